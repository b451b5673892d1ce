"""Forward pooling against eager."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.harness import (
    FLOATS,
    INF,
    NAN,
    POOLS,
    avg_pool,
    channels_last,
    compare_values,
    indexed_max_pool,
    max_pool,
    with_specials,
)

SHAPES = {
    "1d": ((2, 3, 101), (4,)),
    "1d unbatched": ((3, 11), (4,)),
    "2d": ((2, 3, 23, 37), (3, 5)),
    "2d unbatched": ((3, 9, 50), (2, 3)),
    "even": ((1, 2, 34, 48), (2, 3)),
    "small windows": ((2, 3, 13, 14), (6, 7)),
    "None keeps an axis": ((2, 3, 5, 41), (None, 2)),
    "same size": ((1, 2, 4, 5), (4, 5)),
    "larger output": ((1, 2, 3, 40), (7, 3)),
    "global": ((2, 5, 7, 7), (1, 1)),
    "one output": ((1, 1, 9, 9), (1, 1)),
    "3d": ((2, 2, 7, 9, 11), (2, 2, 3)),
    "3d unbatched": ((2, 5, 9, 11), (3, None, 2)),
    "3d global": ((2, 3, 4, 5, 6), (1, 1, 1)),
}


def all_pools(size):
    # The inputs are distinct, or two pools would share a kernel.
    return lambda x: [pool(x + shift, size) for shift, pool in enumerate(POOLS)]


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.sampled(cpp="[123]d$|even|larger|global")
def test_shapes(target, name):
    shape, size = SHAPES[name]
    assert target.check(all_pools(size), torch.randn(shape)).fallbacks == []


LAYOUTS = {
    "channels last": channels_last,
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: x.repeat_interleave(2, -1)[..., 1::2],
    "expanded": lambda x: x[:, :1].expand(x.shape),
    "batch last": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("shape", "size"), [((2, 8, 14, 18), (3, 2)), ((2, 3, 6, 7, 8), (3, 2, 2))], ids=["2d", "3d"])
@pytest.mark.sampled(cpp="2d-(channels|transposed|sliced)|3d-channels")
def test_any_strides_give_eagers_indices_and_layout(target, layout, shape, size):
    x = LAYOUTS[layout](torch.randn(shape))
    target.check(lambda x: (avg_pool(x, size), indexed_max_pool(x, size), indexed_max_pool(x, (1,) * len(size))), x)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dtypes_with_ties_nan_and_infinities(any_target, dtype):
    xs = [with_specials(torch.randn(2, 3, 17, 22, dtype=dtype), share=0.02) for _ in POOLS]
    any_target.check(lambda *xs: [pool(x, (3, 4)) for x, pool in zip(xs, POOLS)], *xs)


@pytest.mark.parametrize("repeat", [1, 20], ids=["unrolled", "looped"])
def test_which_element_wins(target, repeat):
    windows = [[1, 5, 5, 2], [NAN, INF, NAN, 0], [-INF] * 4, [0.0, -0.0, 0.0, -1]]
    x = F.pad(torch.tensor(windows), (0, 4 * repeat - 4), value=-INF).view(1, 1, -1)
    values, indices = target.run(lambda x: indexed_max_pool(x, (4,)), x).outputs
    assert indices.flatten().tolist() == [1, 4 * repeat + 2, 8 * repeat, 12 * repeat]
    torch.testing.assert_close(values.flatten().cpu(), torch.tensor([5, NAN, -INF, 0]), equal_nan=True)


def test_half_precision_sums_are_kept_in_float32(target):
    large, many = torch.full((1, 2, 15, 17), 30000.0).half(), torch.full((1, 1, 16, 16, 16), 3.0).bfloat16()
    run = target.run(lambda a, b: (avg_pool(a, (2, 3)), avg_pool(a, (8, 9)), avg_pool(b, (2, 2, 2))), large, many)
    assert [output.unique().tolist() for output in run.outputs] == [[30000.0], [30000.0], [3.0]]


def test_values_that_tie_after_rounding_tie_when_the_producer_is_fused(target):
    x = (torch.arange(64.0) / 64).bfloat16().view(1, 1, 64)

    def fn(x):
        return indexed_max_pool(x + 100, (2,))

    torch.testing.assert_close(target.run(fn, x).outputs, list(fn(*target.place(x))), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "size"), [((0, 2, 5, 7), (3, 3)), ((2, 3, 4, 5), (0, 3)), ((0, 2, 3, 4, 5), (2, 2, 2))]
)
def test_empty_batches_and_outputs(target, shape, size):
    target.check(all_pools(size), torch.randn(shape))


@pytest.mark.parametrize(
    ("pool", "x", "size"),
    [
        (avg_pool, torch.ones(1, 1, 5, 7, dtype=torch.uint8), (3, 3)),
        (avg_pool, torch.ones(1, 1, 4, 4, 4, dtype=torch.int32), (2, 2, 2)),
        (avg_pool, torch.ones(1, 1, 4, 4, dtype=torch.complex64), (2, 2)),
        (avg_pool, torch.ones(1, 1, 0, 4), (2, 2)),
        (max_pool, torch.ones(1, 1, 4, 6, dtype=torch.int64), (2, 2)),
        (max_pool, torch.ones(1, 1, 4, 6, dtype=torch.bool), (1, 1)),
    ],
)
def test_what_eager_rejects_gets_its_message(target, pool, x, size):
    with pytest.raises((RuntimeError, ValueError)) as eager:
        pool(*target.place(x), size)
    with pytest.raises((RuntimeError, ValueError)) as ours:
        target.run(lambda x: pool(x, size), x)
    assert str(eager.value) in str(ours.value)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "bins"), [(70001, 50021), (46349, 70001)])
@pytest.mark.sampled(cpp="70001-50021", interpreter="70001-50021")
def test_index_times_size_past_int32(target, length, bins):
    """Eager's CUDA kernels overflow here and read out of bounds, so eager runs on the CPU alone."""

    def fn(x, y):
        return avg_pool(x, (bins,)), indexed_max_pool(y, (bins,))

    args = torch.randn(1, 1, length), torch.randn(1, 1, length)
    compare_values(target.run(fn, *args, grad=True).outputs, fn, args, grad=True)


@pytest.mark.slow
def test_generated_code_does_not_grow_with_the_window(target):
    def lines(side):
        return target.check(all_pools((1, 2)), torch.randn(1, 1, side, 2 * side + 1)).code.count("\n")

    assert lines(400) < 1.5 * lines(100)
