"""The Triton kernels of our graphs are built around faults of ptxas and of Triton, and no other kernel is."""

import re
import subprocess

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.codecache import PyCodeCache
from torch._inductor.utils import Placeholder, get_code

from inductor_ext._core.compat import triton_builds as builds
from tests.support import sm90
from tests.support.harness import conv_operands, python, sm90_builds

PACKED = re.compile(r"\.[su]16x2")
OPERATIONS = {"add": torch.add, "min": torch.minimum, "max": torch.maximum}


def packing_kernel(instruction, is_marked):
    """A kernel that applies one packed instruction, whatever LLVM would choose."""
    source = f"""
import triton
import triton.language as tl

@triton.jit
def {Placeholder.KERNEL_NAME}(a, b, out):
    at = tl.arange(0, 256)
    operands = [tl.load(a + at), tl.load(b + at)]
    tl.store(out + at, tl.inline_asm_elementwise("{instruction} $0, $1, $2;", "=r,r,r", operands, tl.int32, True, 1))
"""
    source = builds.marked(source) if is_marked else source
    return source.replace(str(Placeholder.KERNEL_NAME), "kernel")


def dilated_filter_of_a_triangle():
    """Each tap compares its position with the channel plus a constant, and LLVM adds those constants in pairs."""

    def fn(x, weight, bias):
        return F.conv1d(x.tril(), weight, bias, stride=2, padding=4202, dilation=300, groups=16)

    return fn, *conv_operands((2, 16, 988), (32, 1, 15), torch.float64)


def ptx_of(sources, folder):
    """Triton's cache starts empty, so that each kernel passes through our wrappers."""
    return [build.ptx for build in sm90_builds(sources, folder, TRITON_CACHE_DIR=folder)]


def marked_and_unmarked():
    settings = "@triton_heuristics.template(\n{'signature': {'a': '*i32', 'b': '*i32', 'out': '*i32'}}\n)\n@triton.jit"
    return [packing_kernel("add.s16x2", is_marked).replace("@triton.jit", settings) for is_marked in (True, False)]


def test_a_dense_filter_keeps_its_sums_in_registers(triton, tmp_path):
    """With more positions for each thread, this kernel spills registers, and takes three times as long as stock."""
    from triton import knobs

    def fn(x, weight):
        return F.gelu(F.conv1d(x, weight, padding=1))

    code = "\n".join(get_code(triton.compile(fn), *triton.place(torch.empty(2, 16, 4096), torch.empty(64, 16, 3))))
    sm90_builds(sm90.tile_kernels(code), tmp_path)
    usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "0.cubin"], text=True)
    assert "STACK:0 " in usage


def test_only_a_marked_kernel_is_unpacked(triton, tmp_path):
    assert [bool(PACKED.search(ptx)) for ptx in ptx_of(marked_and_unmarked(), tmp_path)] == [False, True]


def test_only_a_marked_kernel_is_built_again_when_the_layout_pass_fails(triton, tmp_path):
    program = """
        import sys
        from triton._C.libtriton import passes
        from tests.support import sm90

        def fail(manager):
            raise RuntimeError("the pass is broken")

        passes.ttgpuir.add_remove_layout_conversions = fail
        for source in sys.argv[2:]:
            print("built", bool(sm90.build(source, sys.argv[1]).asm["cubin"]))
    """
    done = python(program, tmp_path, *marked_and_unmarked(), check=False, TRITON_CACHE_DIR=tmp_path)
    assert done.stdout.splitlines() == ["built True"]
    assert done.stderr.count("kernel is built again with its layout conversions") == 1
    assert "RuntimeError: the pass is broken" in done.stderr


def test_several_stores_after_the_loop_of_a_reduction(triton):
    """The layout pass of Triton 3.6 fails on the kernel that saves the parts of this SiLU's gradient."""

    def fn(x, weight):
        top = x.amax(-1).amax(-1)
        product = top @ weight
        torch._assert_async((top.clamp(max=0.3) <= 0.3).all())
        gated = F.silu(top)
        return product, gated.argmax(), gated

    x = torch.randn(1, 2, 5000).bfloat16()
    x[0, 0, 0] = 8
    triton.check(fn, x.mT.contiguous().mT, torch.ones(1, 16).bfloat16(), grad=True, dynamic=True)


@pytest.mark.parametrize("backend", ["inductor_ext", "inductor"])
def test_inductors_own_kernels_are_marked_in_our_graphs_alone(triton, backend):
    (source,) = sm90.kernels(triton.check(torch.sin, torch.randn(5), backend=backend).code)
    assert ("the mends of inductor-ext" in source) == (backend == "inductor_ext")


@pytest.mark.slow
def test_the_indices_of_a_fused_producer_are_unpacked(triton, tmp_path):
    fn, *operands = dilated_filter_of_a_triangle()
    code = "\n".join(get_code(triton.compile(fn), *triton.place(*operands)))
    (ptx,) = ptx_of(sm90.tile_kernels(code), tmp_path)
    assert not PACKED.search(ptx)


@pytest.mark.parametrize("kind", ["s16", "u16"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_unpacked_instruction_gives_the_same_values(gpu, operation, kind):
    low = -(2**15) if kind == "s16" else 0
    a, b = torch.randint(low, low + 2**16, (2, 512), device="cuda")
    out = torch.empty(512, dtype=torch.int16, device="cuda")
    kernel = PyCodeCache.load(packing_kernel(f"{operation}.{kind}x2", is_marked=True)).kernel
    built = kernel[(1,)](*(each.view(torch.int32) for each in (a.short(), b.short(), out)))
    assert not PACKED.search(built.asm["ptx"])
    assert torch.equal(out, OPERATIONS[operation](a, b).short())


def test_a_kernel_from_one_of_inductors_worker_processes_is_unpacked_and_right(gpu, tmp_path):
    program = """
        from torch._inductor.async_compile import AsyncCompile
        from tests.support.harness import Target
        from tests.codegen.test_triton_builds import dilated_filter_of_a_triangle

        AsyncCompile.wait_pool_ready()
        assert AsyncCompile.use_process_pool()
        Target("triton", "cuda").check(*dilated_filter_of_a_triangle())
    """
    python(program, TORCHINDUCTOR_COMPILE_THREADS=2, TORCHINDUCTOR_CACHE_DIR=tmp_path, TRITON_CACHE_DIR=tmp_path)
    built = [file.read_text() for file in tmp_path.rglob("*.ptx")]
    assert built and not any(map(PACKED.search, built))
