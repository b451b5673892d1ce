from setuptools import find_packages, setup

# These folders install inside the package, and never under their bare names.
INNER_FOLDERS = ("lowerings", "codegen", "benchmarks")
PACKAGES = {
    *find_packages(include=["inductor_ext", "inductor_ext.*"]),
    *(f"inductor_ext.{name}" for name in find_packages() if name.partition(".")[0] in INNER_FOLDERS),
}

setup(
    name="inductor-ext",
    version="0.1.0",
    description="An Inductor backend with fused attention, window ops, softmax, cross entropy and device asserts",
    python_requires=">=3.10",
    package_dir={"inductor_ext": "inductor_ext", **{f"inductor_ext.{folder}": folder for folder in INNER_FOLDERS}},
    packages=sorted(PACKAGES),
    # Every file of a package is shipped, and the key of the compile caches hashes the same files.
    package_data={"": ["*"]},
    install_requires=["torch>=2.11", "sympy", "filelock", "ijson>=3.1", "rich>=13", "tabulate"],
    extras_require={
        "triton": ["triton; sys_platform == 'linux'"],
        # Torch's XPU wheels pin these. Kernels build only with 2026.0 or later, but torch 2.11 and 2.12 pin 2025.3, and
        # a higher floor would make pip replace that torch or its runtime. The target reports an old release itself.
        "sycl": [
            f"{package}>=2025.3; sys_platform == 'linux' and platform_machine == 'x86_64'"
            for package in ("intel-sycl-rt", "intel-opencl-rt", "dpcpp-cpp-rt")
        ],
        "vulkan": ["wgpu>=0.33; python_version >= '3.11'"],
        "bench": ["matplotlib>=3.7"],
        "test": [
            *("expecttest", "hypothesis", "numpy", "pytest", "pytest-xdist", "matplotlib>=3.7", "setuptools>=70.1"),
            *("accelerate", "transformers>=5.17,<6"),
        ],
        "lint": ["import-linter>=2.6", "mypy", "ruff"],
    },
    entry_points={
        "torch_dynamo_backends": ["inductor_ext = inductor_ext._backend:backend"],
        "console_scripts": ["inductor-ext = inductor_ext._cli.main:main"],
    },
)
