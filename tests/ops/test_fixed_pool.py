"""``avg_pool`` and ``max_pool``, with their gradients."""

import re

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import generated_code
from tests.support.harness import FLOATS, INF, channels_last, evaluate, with_specials

aten = torch.ops.aten

# Each holds the size of the input, and the kernel, stride, padding and ceil_mode of the pool.
GEOMETRIES = {
    "resnet": ((2, 8, 12, 16), 3, 2, 1, False),
    "halving": ((2, 4, 8, 12), 2, 2, 0, False),
    "overhang": ((1, 3, 8, 10), 3, 2, 0, True),
    "odd": ((2, 3, 9, 11), (3, 2), (1, 3), (1, 1), True),
    "gaps": ((1, 2, 13, 14), 2, 5, 0, False),
    "overlapping": ((1, 2, 12, 12), 7, 1, 3, False),
    "wider_than_the_input": ((1, 2, 3, 4), 5, 1, 2, False),
    "tiles": ((2, 2, 15, 24), (7, 8), None, 0, False),
    "global": ((2, 4, 7, 7), 7, 1, 0, False),
    "one_tap": ((1, 2, 5, 7), 1, 2, 0, False),
    "unbatched": ((3, 6, 8), 3, 2, 1, False),
    "1d": ((2, 3, 40), 9, 1, 0, False),
    "1d_long": ((1, 2, 150), 71, 2, 30, True),
    "3d": ((1, 4, 5, 6, 8), 3, 2, 1, False),
    "3d_flat": ((1, 2, 4, 6, 7), (1, 3, 2), (1, 2, 2), (0, 1, 0), True),
}
SAMPLED = pytest.mark.sampled(cpp="resnet|odd|1d_long|3d_flat", sycl="resnet|overlapping")


def pool_of(kind, name):
    size, kernel, stride, padding, ceil_mode = GEOMETRIES[name]
    pool = getattr(F, f"{kind}_pool{int(name[0]) if name[0].isdigit() else 2}d")
    return size, lambda x, **options: pool(x, kernel, stride, padding, ceil_mode=ceil_mode, **options)


def both_layouts(x):
    return [x, channels_last(x)] if x.dim() > 3 else [x]


@SAMPLED
@pytest.mark.parametrize("name", GEOMETRIES)
def test_average(any_target, name):
    size, pool = pool_of("avg", name)
    x = with_specials(torch.randn(size) * 4, share=0.01)

    def fn(*inputs):
        return pool(inputs[0]), pool(inputs[-1], count_include_pad=False)

    any_target.check(fn, *both_layouts(x), grad=True)


@SAMPLED
@pytest.mark.parametrize("name", GEOMETRIES)
def test_maximum(any_target, name):
    size, pool = pool_of("max", name)
    x = with_specials(torch.randn(size) * 2, share=0.02)

    def fn(*inputs):
        return [pool(each, return_indices=True) for each in inputs], pool(inputs[0].detach() + 1)

    any_target.check(fn, *both_layouts(x), grad=True)


@pytest.mark.sampled(cpp="bfloat16", sycl="float64")
@pytest.mark.parametrize("dtype", [each for each in FLOATS if each != torch.float32], ids=str)
def test_types(any_target, dtype):
    x = torch.randn(2, 8, 9, 16).to(dtype)

    def fn(x, y):
        return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(y, (2, 5), 1, (1, 2), divisor_override=-4)

    any_target.check(fn, channels_last(x), x.round(), grad=True)


@pytest.mark.sampled(cpp="small", sycl="small")
@pytest.mark.parametrize("arguments", [(3, 2, 1, 2), ((2, 17), (3, 1), (1, 8), (3, 2))], ids=["small", "long"])
def test_dilation(any_target, arguments):
    x = with_specials(torch.randn(1, 2, 11, 36))
    any_target.check(lambda x: F.max_pool2d(x, *arguments, ceil_mode=True, return_indices=True), x, grad=True)


@pytest.mark.parametrize("dilation", [1, 2])
def test_a_padded_window_of_negative_infinity_names_a_real_element(any_target, dilation):
    x = torch.randn(1, 2, 8, 8)
    x[..., :6, :6] = -INF
    any_target.check(lambda x: F.max_pool2d(x, 5, 2, 2, dilation, return_indices=True), x, grad=True)


def test_indices_count_in_the_logical_plane_whatever_the_strides(target):
    target.check(lambda x: F.max_pool2d(x, (6, 7), return_indices=True), torch.randn(2, 2, 21, 12).mT, grad=True)


def test_an_input_that_is_the_same_along_its_rows(any_target):
    """In C++, some of the taps are then vectors and others are scalars."""
    any_target.check(lambda x: F.max_pool1d(x.expand(3, 900), 13, 13, 6, 2), torch.randn(3, 1).double(), grad=True)


def test_elements_tie_as_eager_rounds_them(target):
    x, pool = torch.randn(2, 4, 8, 8).bfloat16(), lambda x: F.max_pool2d(x * 0.01 + 1, 3, 1, return_indices=True)[1]
    with torch._inductor.config.patch(emulate_precision_casts=True):
        assert torch.equal(target.run(pool, x).outputs[0].cpu(), pool(x))


@pytest.mark.parametrize(("kernel", "dtype"), [(3, torch.uint8), (13, torch.uint8), (17, torch.int16)])
def test_training_saves_only_small_offsets(target, kernel, dtype):
    saved = []

    def fn(x):
        return F.avg_pool2d(F.max_pool2d(x, kernel, 2), 2)

    (x,) = target.place(torch.randn(1, 2, 20, 20))
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.dtype) or each, lambda each: each):
        target.compile(fn)(x.requires_grad_())
    assert saved == [dtype]


def test_the_gradient_follows_indices_that_no_maximum_would_give(any_target):
    """Two windows name different rows of the column that they share."""
    x, grad = torch.zeros(1, 1, 3, 5), torch.tensor([[[[2.0, 3.0]]]])

    def fn(grad, x, indices):
        return aten.max_pool2d_with_indices_backward(grad, x, [3, 3], [2, 2], [0, 0], [1, 1], False, indices)

    any_target.check(fn, grad, x, torch.tensor([[[[2, 12]]]]))


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["contiguous", "last"])
def test_a_large_gradient_on_a_cpu_is_scattered_and_summed_in_float32(cpp, layout):
    x = layout(torch.randn(2, 16, 64, 64).bfloat16())
    assert "max_gradient<true>" in cpp.check(lambda x: F.max_pool2d(x, 5, 1, 2), x, grad=True).code


@pytest.mark.sampled(cpp="max", sycl="avg")
@pytest.mark.parametrize("kind", ["avg", "max"])
def test_one_graph_serves_other_sizes(any_target, kind):
    """The sizes keep their remainders by the stride, on which torch 2.11 itself guards."""

    def fn(x):
        return getattr(F, f"{kind}_pool2d")(x, 3, 2, 1)

    compiled = any_target.compile(fn, dynamic=True)
    for number, size in enumerate([(2, 3, 9, 12), (4, 5, 31, 6), (3, 2, 5, 42)]):
        x = torch.randn(size)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            any_target.compare(evaluate(compiled, any_target.place(x), grad=True), fn, (x,), grad=True)


def test_neighbours_fuse_into_one_kernel(triton):
    def fn(x, scale, bias):
        return F.max_pool2d(F.relu(x * scale), 3, 2, 1) + bias

    run = triton.check(fn, channels_last(torch.randn(2, 8, 12, 12)), torch.randn(8, 1, 1), torch.randn(8, 1, 1))
    assert (run.kernels, run.tile_kernels) == ([1], ["max_pool"])


@pytest.mark.parametrize("kind", ["avg", "max"])
def test_few_large_windows_go_to_the_kernel_of_the_adaptive_pools(triton, kind):
    x = with_specials(torch.randn(1, 2, 70, 45), share=0.0005)
    run = triton.check(lambda x: getattr(F, f"{kind}_pool2d")(x, (33, 44)), x, grad=True)
    assert run.tile_kernels[0].startswith(f"adaptive_{kind}_pool")


@pytest.mark.parametrize("kind", ["avg", "max"])
def test_large_windows_in_short_aligned_rows_are_one_reduction(triton, kind):
    run = triton.check(lambda x: getattr(F, f"{kind}_pool2d")(x, 8), with_specials(torch.randn(2, 3, 17, 16), 0.002))
    assert (run.kernels, run.tile_kernels) == ([1], [])


def test_a_result_that_eager_lays_out_differently_needs_no_copy(triton):
    assert triton.check(lambda x: F.avg_pool3d(x, 2, 1), channels_last(torch.randn(1, 4, 4, 5, 6))).kernels == [1]


def test_a_producer_with_many_loads_gets_a_buffer_before_a_large_window(triton):
    run = triton.check(lambda *parts: F.avg_pool2d(sum(parts), 7, 1, 3), *torch.randn(6, 1, 2, 12, 12))
    assert run.passes_over_first_input == 1
    assert run.kernels[0] == len(run.tile_kernels) + 1


def test_the_work_grows_with_the_side_of_a_window_and_not_with_its_area():
    def additions(side):
        code = generated_code(lambda x: F.avg_pool2d(x, side, 1), torch.randn(4, 8, 128, 128))
        return len(re.findall(r"= tmp\d+ \+ tmp\d+", code))

    assert 0 < additions(48) <= 4 * additions(12)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8], ids=str)
def test_integers_that_eager_takes_stay_right(cpp, dtype):
    x = torch.randint(3, (1, 2, 7, 8), dtype=dtype)
    cpp.check(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x)
    cpp.check(lambda x: F.avg_pool2d(x.long() * 7, 3, 2, 1), x)


@pytest.mark.parametrize("fn", [lambda x: F.avg_pool2d(x.int(), 2), lambda x: F.avg_pool3d(x.half(), 2)])
def test_types_that_eager_rejects_get_its_error(cpp, fn):
    x = torch.randn(2, 4, 4, 4)
    with pytest.raises(RuntimeError) as expected:
        fn(x)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        cpp.run(fn, x)


def test_an_empty_batch(target):
    target.check(lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2), torch.randn(0, 2, 4, 4), grad=True)
