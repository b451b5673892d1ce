"""Code for GPUs that the tests never run on. It is generated with their properties, and built for them."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.runtime import triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties

import inductor_ext
from inductor_ext.codegen.common.target import TritonTarget
from tests.support import sm90
from tests.support.harness import conv_operands, python, safe_softmax

GFX942 = DeviceProperties("hip", 0, 304, cc="gfx942", major=9, max_threads_per_block=1024, warp_size=64)


def nvidia(capability):
    return DeviceProperties("cuda", 0, 80, cc=capability, max_threads_per_block=1024, warp_size=32)


@pytest.mark.slow
def test_long_softmax_rows_fit_a_gfx942_work_group(triton, monkeypatch, tmp_path):
    monkeypatch.setattr(TritonTarget, "properties", GFX942._replace(multi_processor_count=1))
    run = triton.check(lambda x: safe_softmax(x, 1), torch.randn(2, 70_000))
    (source,) = sm90.tile_kernels(run.code)
    (file := tmp_path / "kernel.py").write_text(source)
    program = """
        import sys, pathlib
        from tests.support import sm90

        file = pathlib.Path(sys.argv[1])
        built = sm90.build(file.read_text(), file.parent, target=("hip", "gfx942", 64))
        print(built.asm["amdgcn"])
    """
    assert re.search(r"\.max_flat_workgroup_size: (\d+)", python(program, file).stdout)[1] == "1024"


@pytest.mark.parametrize("version", [(3, 6), (3, 7)])
def test_rocm_reads_a_flag_where_it_would_drop_a_device_assert(triton, monkeypatch, version):
    def fn(x):
        torch._assert_async((x > 0).all(), "not positive")
        return x + 1

    monkeypatch.setattr(TritonTarget, "properties", GFX942)
    monkeypatch.setattr(triton_heuristics, "get_triton_version", lambda: version, raising=False)
    traps = version == (3, 7) and hasattr(triton_heuristics, "_should_enable_triton_debug_asserts")
    code = triton.check(fn, torch.ones(9)).code
    assert ("tl.device_assert(" in code, "raise RuntimeError('not positive" in code) == (traps, not traps)


@pytest.mark.parametrize(("capability", "choice"), [(75, "stock"), (80, "Triton tile kernel")])
def test_without_tensor_cores_a_dense_convolution_is_the_librarys(triton, monkeypatch, capability, choice):
    monkeypatch.setattr(TritonTarget, "properties", nvidia(capability))
    operands = triton.place(*conv_operands((1, 32, 40), (32, 32, 3), torch.float16))
    (op,) = inductor_ext.explain(F.conv1d, *operands, options=triton.options).ops
    assert op.choice == choice
    assert ("no matrix instructions" in op.reason) == (choice == "stock")
