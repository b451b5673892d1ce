"""Building, caching and launching SYCL kernels, and what is said when a tool is missing."""

import logging
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest
import torch

from inductor_ext import SyclError
from inductor_ext.codegen.sycl import cpu_builder, runtime, toolchain
from tests.support.harness import python

pytestmark = pytest.mark.usefixtures("sycl")

FILL = """
KERNEL void fill(int32_t *out, int32_t *error, int64_t value) {
    if (ext::require(value >= 0, error, 1)) out[ext::this_item().get_global_id(1)] = value;
}
"""


def fill(value, source=FILL, kernel=None):
    out = torch.zeros(16, dtype=torch.int32)
    kernel = kernel or runtime.Program().add("fill", source, ["negative"])
    kernel(out, sizes=[value], items=(1, 16), group=(1, 16))
    return out.tolist()


@pytest.fixture
def builds(tmp_path, monkeypatch, caplog):
    """How many builds there have been, in a cache that starts empty."""
    toolchain.cpu_queue()
    cpu_builder.machine_code("#error", [])  # This starts the helper, which needs the host library in the cache.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "inductor_ext")
    return lambda: caplog.text.count("so it is built")


def test_the_cache_follows_source_flags_and_toolchain_and_mends_damage(builds, tmp_path, monkeypatch):
    assert (fill(1), fill(2), builds()) == ([1] * 16, [2] * 16, 1)
    (binary,) = tmp_path.rglob("*.bin")
    binary.write_bytes(binary.read_bytes()[:-100])
    assert (fill(3), fill(3), builds()) == ([3] * 16, [3] * 16, 2)
    assert (fill(4, FILL.replace("= value", "= -value")), builds()) == ([-4] * 16, 3)
    monkeypatch.setattr(runtime, "FLAGS", (*runtime.FLAGS, "-DUNUSED"))
    assert (fill(5), builds()) == ([5] * 16, 4)
    monkeypatch.setattr(toolchain, "version", lambda: "another")
    assert (fill(6), builds()) == ([6] * 16, 5)


def test_a_compile_error_gives_the_compilers_words_and_the_source(builds, tmp_path):
    with pytest.raises(SyclError, match="undeclared identifier 'nonesuch'") as error:
        fill(1, FILL.replace("= value", "= nonesuch"))
    (source,) = tmp_path.rglob("*.cpp")
    assert f"{source}:4:" in str(error.value)
    assert "nonesuch" in source.read_text().splitlines()[3]
    assert not list(tmp_path.rglob("*.bin"))


USER_PROGRAM = """
    import logging, torch
    logging.basicConfig()
    logging.getLogger("inductor_ext").setLevel(logging.INFO)

    def fn(x):
        return (x @ x.sin()).softmax(1)

    x = torch.randn(20, 20)
    torch.testing.assert_close(torch.compile(fn, backend="inductor_ext")(x), fn(x))
"""


@pytest.mark.slow
def test_processes_that_start_together_build_once_and_a_later_one_not_at_all(tmp_path):
    def log(_=None):
        return python(USER_PROGRAM, INDUCTOR_EXT_TARGET="sycl", TORCHINDUCTOR_CACHE_DIR=tmp_path).stderr

    with ThreadPoolExecutor() as threads:
        together = "".join(threads.map(log, range(2)))
    assert together.count("-> SYCL") >= 2
    assert (together.count(".so is not cached"), together.count(".bin is not cached")) == (1, 1)
    assert "inductor_ext" not in log()


AFTER_TORCHS_XPU_QUERY = """
    import ctypes, os, pytest
    from inductor_ext import SyclError
    from inductor_ext.codegen.sycl import toolchain
    from tests.codegen.test_sycl_runtime import FILL, fill

    def sycl_sees_no_cpu():
        with pytest.raises(SyclError, match="No device"):
            toolchain.host().sycl_open_cpu(ctypes.byref(ctypes.c_void_p()))

    sycl_sees_no_cpu()  # SYCL lists its platforms here, as it does in torch.xpu.is_available()
    environment = dict(os.environ)
    assert fill(3, f"{FILL}// {os.urandom(8).hex()}") == [3] * 16  # a source that no cache holds
    assert dict(os.environ) == environment
    sycl_sees_no_cpu()
"""


def test_cpu_kernels_build_and_run_after_sycl_has_listed_devices_without_the_cpu(tmp_path):
    python(AFTER_TORCHS_XPU_QUERY, OCL_ICD_VENDORS=tmp_path, OCL_ICD_FILENAMES="")


def test_a_compiler_that_dies_is_reported_and_the_next_build_has_a_new_one(monkeypatch):
    cpu_builder.machine_code("#error", [])
    process, send = cpu_builder._helper()._process, cpu_builder.pickle.dump
    with monkeypatch.context() as patch:
        patch.setattr(cpu_builder.pickle, "dump", lambda *args: (os.kill(process.pid, signal.SIGKILL), send(*args)))
        with pytest.raises(SyclError, match="process ended with status -9"):
            cpu_builder.machine_code("#error first", [])
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "level_zero:gpu")  # This is meant for torch, and not for the helper.
    assert "error: second" in cpu_builder.machine_code("#error second", [])


def test_a_driver_that_does_not_load_names_the_cure(monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "cpu_driver", lambda: tmp_path / "libintelocl.so")
    with pytest.raises(SyclError, match=r"libintelocl\.so gave no CPU device: .* Install inductor-ext with its sycl"):
        toolchain.cpu_queue.__wrapped__()


def test_a_release_that_cannot_build_names_the_cause_and_the_cure(sycl, monkeypatch):
    for name in ("version", "host", "cpu_queue"):
        monkeypatch.setattr(toolchain, name, getattr(toolchain, name).__wrapped__)
    installed, releases = metadata.version, {"intel-sycl-rt": "2026.0.0"}
    monkeypatch.setattr(metadata, "version", lambda package: releases.get(package) or installed(package))
    assert toolchain.version() == "2026.0.0"
    releases["intel-sycl-rt"] = "2025.3.2"
    with pytest.raises(Exception, match=r"SyclError: .* 2026\.0 or later.* 2025\.3\.2 .*device libraries.*torch 2\.13"):
        sycl.run(torch.sin, torch.ones(3))


def test_a_missing_toolchain_or_compiler_names_the_cure(sycl, tmp_path, monkeypatch):
    def absent(package):
        raise metadata.PackageNotFoundError(package)

    for name in ("host", "cpu_queue"):
        monkeypatch.setattr(toolchain, name, getattr(toolchain, name).__wrapped__)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(SyclError, match=r"found no no-such-compiler\. Install g\+\+, or set CXX"):
        toolchain.host()
    monkeypatch.setattr(metadata, "files", absent)
    with pytest.raises(Exception, match=r"intel-sycl-rt, which is not installed\. Install inductor-ext with its sycl"):
        sycl.run(torch.sin, torch.ones(3))


AS_AN_XPU = """
    import ctypes, pathlib, sys, types, pytest, torch
    from inductor_ext.codegen.sycl import runtime, toolchain
    from tests.codegen.test_sycl_runtime import FILL, fill

    host, address = toolchain.host(), ctypes.c_void_p()
    host.sycl_open_cpu(ctypes.byref(address))
    torch.xpu.current_stream = {torch.device("xpu", 1): types.SimpleNamespace(sycl_queue=address.value)}.get
    queue = runtime.current_queue(torch.device("xpu", 1))
    runtime.current_queue = lambda device: queue
    runtime._pinned_flag = lambda: torch.zeros((), dtype=torch.int32)
    launch, waits = host.sycl_launch, []
    host.sycl_launch = lambda *args: (waits.append(args[-1]), launch(*args[:-1], True))
    runtime.cache.cache_dir = lambda: sys.argv[1]

    kernel = runtime.Program().add("fill", FILL, ["negative"])
    assert fill(7, kernel=kernel) == [7] * 16
    with pytest.raises(RuntimeError, match="negative"):
        fill(-1, kernel=kernel)
    assert fill(8, kernel=kernel) == [8] * 16
    assert waits == [False] * 3
"""


@pytest.mark.slow
def test_the_xpu_path_takes_torchs_queue_loads_spirv_with_correct_rounding_and_never_waits(tmp_path):
    """The CPU device stands in for the XPU. It always rounds correctly, so SYCL's trace shows what a driver is told."""
    variables = {"OCL_ICD_FILENAMES": toolchain.cpu_driver(), "SYCL_UR_TRACE": 2}
    trace = python(AS_AN_XPU, tmp_path, **variables).stdout
    # Every SPIR-V module starts with this number.
    assert next(tmp_path.rglob("*.bin")).read_bytes()[8:12] == b"\x03\x02\x23\x07"
    *_, load = re.findall(r"<--- urProgramBuild\w*\(.*", trace)
    assert "-cl-fp32-correctly-rounded-divide-sqrt" in load
