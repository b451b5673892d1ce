import dataclasses
import functools
import gc
import importlib.util
import logging
import os
import platform
import re
import sys
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests.support import interpreter

pytest.register_assert_rewrite("tests.support.harness")

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Deterministic mode may demand this setting.
HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if HAS_TRITON and not HAS_GPU:
    assert "triton" not in sys.modules, "the interpreter must be chosen before Triton is imported"
    interpreter.install()

# Each example is a compile. So we draw few examples, always the same ones, and do not shrink them.
_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=3, derandomize=True, phases=[Phase.generate], **_common)
settings.register_profile("thorough", max_examples=100, phases=[Phase.generate], **_common)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run every case on every code generator")


def pytest_collection_modifyitems(config, items):
    def is_spared(item):
        marker = item.get_closest_marker("sampled")
        if not marker or config.getoption("thorough"):
            return False
        generator = next(filter(None, map(item.callspec.params.get, ("target", "any_target", "raising"))), None)
        kept = marker.kwargs.get(
            {"triton": generator if HAS_GPU else "interpreter", "vulkan": "sycl"}.get(generator, generator)
        )
        return kept is not None and not re.search(kept, item.callspec.id.removeprefix(generator))

    config.hook.pytest_deselected(items=list(filter(is_spared, items)))
    items[:] = [item for item in items if not is_spared(item)]


def pytest_collection_finish():
    # Compiles allocate many objects, and each full garbage collection would walk all of torch and sympy.
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call():
    """Removes the handlers that pytest gives torch's trace logger, for which torch would render every graph."""
    with mock.patch.object(logging.getLogger("torch.__trace"), "handlers", []):
        return (yield)


@pytest.fixture(autouse=True, scope="session")
def dtype_rules_built_once():
    """Caches a singleton that Inductor builds anew for each operation, which takes a tenth of a compile."""
    from torch._inductor.dtype_propagation import DtypePropagationOpsHandler as Handler

    stock, rules = Handler.__init__, torch._inductor.utils.op_dtype_propagation_rules
    build = functools.cache(lambda handler, rule_count: stock(handler))
    with mock.patch.object(Handler, "__init__", lambda handler: build(handler, len(rules))):
        yield


@pytest.fixture(autouse=True)
def isolated_compiles(monkeypatch):
    """Graph caches are off because tests swap launch plans, which no cache key covers.

    Matrix products are not padded: on a GPU, Inductor decides that by timing them, and padding changes their strides.
    """
    for variable in [name for name in os.environ if name.startswith("INDUCTOR_EXT_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("COLUMNS", "160")  # This is the width of printed reports.
    torch.manual_seed(0)
    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1, shape_padding=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@pytest.fixture
def cpp():
    from tests.support.harness import Target

    return Target("cpp", "cpu")


@pytest.fixture
def triton():
    """Triton on the GPU if there is one, and else in the interpreter."""
    from tests.support.harness import Target

    if not HAS_TRITON:
        pytest.skip("Triton is not installed")
    return Target("triton", "cuda" if HAS_GPU else "cpu")


@pytest.fixture
def sycl():
    """On the CPU device. It is skipped only where the ``sycl`` extra installs nothing."""
    from tests.support.harness import Target

    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the SYCL toolchain has no wheels for this platform")
    return Target("sycl", "cpu", {"ext.target": "sycl"})


@pytest.fixture
def vulkan():
    """On the best Vulkan device. Without one the tests fail, with a message that says how to get one."""
    from inductor_ext import VulkanError
    from inductor_ext.codegen.vulkan.device import chosen_adapter
    from tests.support.harness import Target

    if sys.version_info < (3, 11):
        pytest.skip("wgpu needs Python 3.11")
    try:
        chosen_adapter("")
    except VulkanError as error:
        pytest.fail(str(error), pytrace=False)
    return Target("vulkan", "cpu", {"ext.target": "vulkan"})


@pytest.fixture
def gpu(triton):
    if not HAS_GPU:
        pytest.skip("needs a GPU")
    return triton


@pytest.fixture
def assert_builds(tmp_path):
    """Builds the tile kernels of generated code for an H100. The interpreter accepts shapes that Triton rejects."""
    from tests.support import harness, sm90

    return lambda code: harness.sm90_builds(sm90.tile_kernels(code), tmp_path)


@pytest.fixture(params=["cpp", "triton"])
def target(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["cpp", "triton", "sycl", "vulkan"])
def any_target(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["cpp", "triton", "sycl", "vulkan"])
def raising(request):
    """Each target, with failures as exceptions."""
    target = request.getfixturevalue(request.param)
    return dataclasses.replace(target, settings={**target.settings, "ext.asserts": "raise"})
