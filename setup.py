from setuptools import setup

setup(
    name="inductor-ext",
    version="0.1.0",
    description="An Inductor backend with fused adaptive pooling and safe softmax",
    python_requires=">=3.10",
    # lowerings/ and codegen/ install inside the package, never under their bare names.
    package_dir={
        "inductor_ext": "inductor_ext",
        "inductor_ext.lowerings": "lowerings",
        "inductor_ext.codegen": "codegen",
    },
    packages=[
        "inductor_ext",
        "inductor_ext.lowerings",
        "inductor_ext.codegen",
        "inductor_ext.codegen.asserts",
        "inductor_ext.codegen.triton",
    ],
    package_data={"inductor_ext": ["py.typed"]},
    install_requires=["torch>=2.11", "sympy"],
    extras_require={
        "triton": ["triton; sys_platform == 'linux'"],
        "bench": ["numpy", "rich"],
        "test": ["expecttest", "hypothesis", "numpy", "pytest", "pytest-xdist", "rich", "setuptools>=70.1"],
        "lint": ["mypy", "ruff"],
    },
    entry_points={"torch_dynamo_backends": ["inductor_ext = inductor_ext._backend:backend"]},
)
