from setuptools import setup

setup(
    name="inductor-ext",
    version="0.1.0",
    description="An Inductor backend with fused adaptive pooling, safe softmax, conv1d and device asserts",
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
        "inductor_ext.codegen.sycl",
        "inductor_ext.codegen.triton",
    ],
    package_data={"inductor_ext": ["py.typed"], "inductor_ext.codegen.sycl": ["*.cpp", "*.hpp"]},
    install_requires=["torch>=2.11", "sympy", "filelock"],
    extras_require={
        "triton": ["triton; sys_platform == 'linux'"],
        # No upper or exact version: torch's XPU wheels pin their own.
        "sycl": [
            f"{package}>=2025.3; sys_platform == 'linux' and platform_machine == 'x86_64'"
            for package in ("intel-sycl-rt", "intel-opencl-rt", "dpcpp-cpp-rt")
        ],
        "bench": ["numpy", "rich"],
        "test": ["expecttest", "hypothesis", "numpy", "pytest", "pytest-xdist", "rich", "setuptools>=70.1"],
        "lint": ["mypy", "ruff"],
    },
    entry_points={"torch_dynamo_backends": ["inductor_ext = inductor_ext._backend:backend"]},
)
