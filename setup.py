from setuptools import setup

setup(
    name="inductor-ext",
    version="0.1.0",
    description="An Inductor backend with fused adaptive pooling, safe softmax, conv1d and device asserts",
    python_requires=">=3.10",
    # These folders install inside the package, never under their bare names.
    package_dir={
        "inductor_ext": "inductor_ext",
        "inductor_ext.lowerings": "lowerings",
        "inductor_ext.codegen": "codegen",
        "inductor_ext.benchmarks": "benchmarks",
    },
    packages=[
        "inductor_ext",
        "inductor_ext._cli",
        "inductor_ext._eager",
        "inductor_ext._flops",
        "inductor_ext._reports",
        "inductor_ext.benchmarks",
        "inductor_ext.lowerings",
        "inductor_ext.codegen",
        "inductor_ext.codegen.asserts",
        "inductor_ext.codegen.cpp",
        "inductor_ext.codegen.sycl",
        "inductor_ext.codegen.triton",
    ],
    package_data={
        "inductor_ext": ["py.typed"],
        "inductor_ext.codegen.cpp": ["*.hpp"],
        "inductor_ext.codegen.sycl": ["*.cpp", "*.hpp"],
    },
    install_requires=["torch>=2.11", "sympy", "filelock", "ijson>=3.1", "rich>=13", "tabulate"],
    extras_require={
        "triton": ["triton; sys_platform == 'linux'"],
        # Torch's XPU wheels pin these. Kernels build only with 2026.0 or later, but torch 2.11 and 2.12 pin 2025.3, and
        # a higher floor would make pip replace that torch or its runtime. The target reports an old release itself.
        "sycl": [
            f"{package}>=2025.3; sys_platform == 'linux' and platform_machine == 'x86_64'"
            for package in ("intel-sycl-rt", "intel-opencl-rt", "dpcpp-cpp-rt")
        ],
        "bench": ["matplotlib>=3.7"],
        "test": ["expecttest", "hypothesis", "numpy", "pytest", "pytest-xdist", "matplotlib>=3.7", "setuptools>=70.1"],
        "lint": ["mypy", "ruff"],
    },
    entry_points={
        "torch_dynamo_backends": ["inductor_ext = inductor_ext._backend:backend"],
        "console_scripts": ["inductor-ext = inductor_ext._cli.main:main"],
    },
)
