"""The C++ loops. They choose their path at run time, so one build with symbolic sizes reaches every path."""

import itertools

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import cpu_vec_isa

import inductor_ext
from inductor_ext._core.decisions import collecting_decisions
from inductor_ext.codegen.cpp import loop_buffer
from tests.support.harness import FLOATS, avg_pool, channels_last, indexed_max_pool, max_pool, with_specials

aten = torch.ops.aten
pytestmark = pytest.mark.skipif(not cpu_vec_isa.pick_vec_isa(), reason="the loops need vector instructions")


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(loop_buffer, "_LARGE", 0)


def every_loop(x, y, grad):
    maxima, indices = indexed_max_pool(x, (3, 5))
    gradients = aten._adaptive_avg_pool2d_backward(grad, x), aten.adaptive_max_pool2d_backward(grad, x, indices)
    return avg_pool(x, (3, 5)), max_pool(y, (3, 37)), maxima, indices, *gradients


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", [channels_last, torch.clone], ids=["channels last", "contiguous"])
@pytest.mark.sampled(cpp="last-torch.bfloat16|contiguous-torch.float64")
@pytest.mark.parametrize("target", ["cpp"], indirect=True)
def test_windows_of_every_kind(target, layout, dtype):
    compiled = target.compile(every_loop, dynamic=True, options={"cpp.threads": 3})
    planes = [(13, 17), (6, 10), (3, 5), (2, 3), (4, 333), (5, 731), (70, 90), (2, 40000)]
    counters.clear()
    with collecting_decisions() as decisions:
        for plane, channels, specials in itertools.product(planes, [7, 2, 9, 70], [0, 0.01, 0.9]):
            if plane[1] * channels < 10**5:
                x = layout(with_specials(torch.randn(4, channels, *plane, dtype=dtype), specials))
                args = x, x.clone(), layout(torch.randn(4, channels, 3, 5, dtype=dtype))
                target.compare(compiled(*args), every_loop, args)
    assert counters["stats"]["unique_graphs"] == 1
    assert [each.choice for each in decisions] == ["C++ loop"] * 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "shape", "view"),
    [
        ((2, 3, 4), (2, 9, 5, 11, 14), channels_last),
        ((90,), (2, 3, 1001), lambda x: x[1]),
        ((3, 4), (2, 3, 27, 20), lambda x: x.mT),
    ],
    ids=["volume", "one offset row", "transposed"],
)
def test_training_keeps_eagers_values_and_layouts(cpp, size, shape, view):
    x = with_specials(torch.randn(shape, dtype=torch.float16), 0.001)
    run = cpp.check(lambda x: indexed_max_pool(view(x), size)[0].relu(), x, grad=True)
    assert "pool<Fold::maximum_with_indices>(" in run.graphs[0] and "max_gradient({" in run.graphs[1]


@pytest.mark.parametrize("target", ["cpp"], indirect=True)
def test_global_pools_with_channels_last_keep_eagers_accuracy(target):
    def fn(x, y):
        return avg_pool(x, (1, 1)), max_pool(y, (1, 1))

    compiled = target.compile(fn, dynamic=True, options={"cpp.threads": 2})
    with collecting_decisions() as decisions:
        for plane, channels in itertools.product([(6, 11), (2, 2048), (17, 241), (300, 301)], [3, 9, 70]):
            # Summed in one chain, the largest of these planes is off by 1e-4.
            x = channels_last(torch.randn(2, channels, *plane) / 1000 + 1.1)
            args = x, with_specials(torch.randn_like(x), 0.001)
            target.compare(compiled(*args), fn, args)
    assert [each.choice for each in decisions] == ["C++ loop"] * 2


def test_a_loop_reads_its_input_before_that_is_overwritten(cpp):
    def fn(x):
        x.mul_(2)
        indices = indexed_max_pool(x, (3, 4))[1]
        x.neg_()
        return indices, x + 1

    assert "pool<Fold::maximum_with_indices>(" in cpp.check(fn, torch.randn(2, 3, 20, 27)).code


def test_an_index_outside_the_plane_is_skipped(cpp):
    indices = torch.tensor([[[[0, -1], [1 << 40, 35]]]])
    run = cpp.run(aten.adaptive_max_pool2d_backward, torch.ones(1, 1, 2, 2), torch.empty(1, 1, 5, 7), indices)
    assert "max_gradient({" in run.code
    assert run.outputs[0].flatten().tolist() == [1] + [0] * 34


def test_explain_names_the_kernel_of_a_loop():
    (op,) = inductor_ext.explain(lambda x: avg_pool(x, (3, 4)).relu(), torch.randn(2, 3, 20, 27)).ops
    assert (op.choice, len(op.kernels), op.fused_with) == ("C++ loop", 1, [])
