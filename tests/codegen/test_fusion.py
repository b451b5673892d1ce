"""Producers and consumers of our kernels: they fuse where they can, and are right where they cannot."""

import pytest
import torch
import torch.nn.functional as F

from inductor_ext import generated_code
from tests.support.harness import POOLS, avg_pool, channels_last, indexed_max_pool, safe_softmax

OPS = {
    "avg": lambda x: avg_pool(x, (3, 4)),
    "max": lambda x: indexed_max_pool(x, (3, 4))[0],
    "softmax": lambda x: safe_softmax(x, -1),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["dense", "nhwc"])
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.sampled(cpp="indexed")
def test_pointwise_neighbours_fuse(target, pool, layout):
    def fn(x, scale, shift):
        pooled = pool((x * scale + shift).relu(), (3, 4))
        values, *indices = pooled if isinstance(pooled, tuple) else (pooled,)
        return (values * scale).tanh(), *(each + 1 for each in indices)

    run = target.check(fn, layout(torch.randn(2, 8, 20, 27)), torch.randn(8, 1, 1), torch.randn(8, 1, 1))
    # In C++ the consumers do not fuse. They and the pool's reductions are separate loop nests of one function.
    nests = {"avg_pool": (4, 2), "max_pool": (3, 2), "indexed_max_pool": (4, 3)}[pool.__name__][layout is channels_last]
    if (pool, layout, torch.backends.cpu.get_cpu_capability()) == (avg_pool, channels_last, "AVX512"):
        nests += 1  # The eight channels fill a vector of AVX2, but not one of AVX-512.
    assert run.kernels == [nests if target.name == "cpp" else 1]
    if target.name == "triton":
        assert run.code.count("tl.store(") == len(run.outputs)


def test_a_flattened_consumer_fuses(triton):
    run = triton.check(lambda x, b: avg_pool(x, (3, 4)).flatten(1) + b, torch.randn(2, 5, 20, 27), torch.randn(60))
    assert run.kernels == [1]


PRODUCERS = {
    "padding": lambda x, i: F.pad(x, (2, 3, 1, 0), value=1.5),
    "padding of a function": lambda x, i: F.pad(x.sin(), (0, 5)),
    "reflection": lambda x, i: F.pad(x, (2, 3, 1, 1), mode="reflect"),
    "concatenation": lambda x, i: torch.cat([x.sin(), x[..., :7] * 2], -1),
    "gather": lambda x, i: x[:, i],
    "gather along the row": lambda x, i: x[..., i.repeat(7)],
    "one element": lambda x, i: x * x[0, 1, 2, 3],
    "positions": lambda x, i: x + torch.arange(x.shape[-1], device=x.device),
    "no input": lambda x, i: torch.arange(x.numel(), device=x.device).view(x.shape) % 7 * 1.0,
    "reshape of a transpose": lambda x, i: x.mT.reshape(2, 3, 27, 20).flip(2),
    "normalisation": lambda x, i: x / x.abs().sum(-1, keepdim=True),
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_any_producer(triton, producer):
    def fn(x, i):
        return [op(PRODUCERS[producer](x, i)) for op in OPS.values()]

    run = triton.check(fn, torch.randn(2, 3, 20, 27), torch.tensor([2, -1, 0, 1]))
    assert len(run.tile_kernels) == len(OPS)


CONSUMERS = {
    "argmax": lambda y: (y.argmax(), (y + 1).argmin(keepdim=True), y.flatten(1).argmax(1), y.argmax(-2)),
    "sum": lambda y: y.flatten().sum(),
    "transpose": lambda y: y.mT.contiguous() + 1,
    "neighbours": lambda y: y + y.flip(-1) + y.roll(1, 1),
    "broadcast": lambda y: y[..., None] * torch.arange(3, device=y.device),
    "positions": lambda y: y + torch.arange(y.numel(), device=y.device).view(y.shape),
    "concatenation": lambda y: torch.cat([y, y * 2], 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["dense", "nhwc"])
@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.sampled(cpp="argmax|sum-nhwc", interpreter="nhwc")
def test_any_consumer(target, consumer, layout):
    def fn(x):
        results = [CONSUMERS[consumer](op(x)) for op in OPS.values()]
        return torch.utils._pytree.tree_map(lambda result: result.contiguous(), results)

    target.check(fn, layout(torch.randn(2, 4, 7, 19)))


def test_a_consumer_with_its_own_indices_is_right_in_every_chunk_of_a_row(triton):
    run = triton.check(
        lambda x, a, b: safe_softmax(x, -1) * a + b, torch.randn(5, 700), torch.randn(700), torch.randn(5, 1)
    )
    assert run.kernels == [1]


def test_an_input_is_read_before_it_is_overwritten(target):
    def fn(x):
        results = [op(x * 2) for op in OPS.values()]
        x.zero_()
        return results

    target.check(fn, torch.randn(2, 3, 20, 27))


def test_the_result_can_be_written_back_into_the_input(target):
    target.check(lambda x: x.copy_(safe_softmax(x.mT, -1)), torch.randn(40, 40))


def test_dropout_after_softmax_keeps_or_zeroes_each_weight(gpu):
    x = torch.randn(64, 200)
    run = gpu.run(lambda x: F.dropout(safe_softmax(x, -1), 0.5), x)
    kept = run.outputs[0].cpu() != 0
    assert 0.45 < kept.float().mean() < 0.55
    torch.testing.assert_close(run.outputs[0].cpu(), 2 * safe_softmax(x, -1) * kept)


def test_a_zero_dim_cpu_tensor_can_scale_a_gpu_input(gpu):
    def fn(x, scale):
        return [op(x * scale) + scale for op in OPS.values()]

    args = torch.randn(2, 3, 20, 27, device="cuda"), torch.tensor(0.5)
    torch.testing.assert_close(gpu.compile(fn)(*args), fn(*args))


def test_a_pool_follows_the_layout_that_inductor_gives_a_convolution(target):
    def fn(x, weight):
        return F.conv2d(avg_pool(F.conv2d(x, weight).relu(), (5, 4)), weight)

    with torch.backends.cudnn.flags(allow_tf32=False, enabled=True):
        target.check(
            fn, torch.randn(2, 8, 30, 33), torch.randn(8, 8, 3, 3) / 8, options={"force_layout_optimization": True}
        )


def test_a_check_stays_out_of_a_reduction_whose_symbolic_rows_may_have_one_element(triton):
    """The check would take the reduction's loops and merge them, and Inductor could not split them again."""

    def fn(x, index):
        return x[..., ::9][:, :, index].sum(-1)

    x, index = channels_last(torch.randn(2, 23, 1, 90)), torch.zeros(1, dtype=torch.long)
    assert "tl.sum(" in generated_code(fn, x, index, dynamic=True)  # Only the code for a GPU had the fault.
    triton.check(fn, x, index, dynamic=True)
