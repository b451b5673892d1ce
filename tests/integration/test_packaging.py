"""The package works outside the checkout, from a wheel and from a git URL."""

import shutil
import subprocess
import zipfile

import pytest

from tests.support.harness import ROOT, python

USER_PROGRAM = """
    import importlib.util, sys
    sys.modules["triton"] = None  # as if it were not installed
    import torch

    x = torch.randn(1, 2, 20, 27)
    pool = torch.nn.AdaptiveMaxPool2d((3, 4))
    torch.testing.assert_close(torch.compile(lambda x: pool(x), backend="inductor_ext")(x), pool(x))
    assert not importlib.util.find_spec("lowerings") and not importlib.util.find_spec("codegen")
    from inductor_ext.codegen.sycl.toolchain import FOLDER
    assert (FOLDER / "host.cpp").exists() and (FOLDER / "prelude.hpp").exists()
    from inductor_ext._compile.cache_key import source_digest
    print(sys.modules["inductor_ext.codegen.triton.pool.kernels"].__file__, source_digest(), sep="\\n")
"""


@pytest.fixture
def sources(tmp_path):
    copy = tmp_path / "sources"
    for folder in ("inductor_ext", "lowerings", "codegen", "benchmarks"):
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


def pip(*args):
    python("-m", "pip", *args, "--quiet", "--no-deps", "--no-build-isolation")


def from_wheel(sources):
    pip("wheel", sources, "--wheel-dir", sources.parent)
    return next(sources.parent.glob("*.whl"))


def from_git(sources):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "sources"]):
        subprocess.run(["git", *command], cwd=sources, check=True, capture_output=True)
    return f"git+{sources.as_uri()}"


@pytest.mark.parametrize("origin", [from_wheel, from_git])
def test_installed_package_runs_with_no_import_and_no_triton(sources, tmp_path, origin):
    from inductor_ext._compile.cache_key import source_digest

    site = tmp_path / "site"
    pip("install", origin(sources), "--target", site)
    shutil.rmtree(sources)
    location, digest = python(USER_PROGRAM, cwd=tmp_path, PYTHONPATH=site).stdout.splitlines()[-2:]
    assert location.startswith(str(site))
    assert digest == source_digest(), "the installed sources differ from the checkout's"


def test_a_new_folder_is_shipped_and_each_shipped_file_is_in_the_cache_key(sources, monkeypatch):
    from inductor_ext._compile import cache_key

    (folder := sources / "codegen" / "shaders").mkdir()
    for name in ("__init__.py", "prelude.wgsl"):
        (folder / name).touch()
    shipped = [name for name in zipfile.ZipFile(from_wheel(sources)).namelist() if name.startswith("inductor_ext/")]
    assert "inductor_ext/codegen/shaders/prelude.wgsl" in shipped
    monkeypatch.setattr(cache_key, "_PACKAGE", sources / "inductor_ext")
    digests = {cache_key.source_digest.__wrapped__()}
    for name in shipped:
        with (sources / name).open("a") as file:
            file.write("\n")
        digests.add(cache_key.source_digest.__wrapped__())
    assert len(digests) == len(shipped) + 1
