"""No kernel grows without bound with its filter or its neighbours. Size stands in for build time, which follows it."""

import ast
import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F

from inductor_ext.codegen.common.windows import Filter
from inductor_ext.codegen.triton.conv import plan as conv_plan
from tests.support import sm90
from tests.support.harness import channels_last, conv_operands, indexed_max_pool, safe_softmax


def longest_kernel(run):
    return max(source.split("# inductor_ext:")[1].count("\n") for source in sm90.tile_kernels(run.code))


def test_every_plan_spells_out_few_inputs():
    geometries = itertools.product([1, 3, 31, 64, 65, 500], [1, 5, 160, 10**5], [1, 3, 300])
    for (taps, stride, dilation), last, aligned in itertools.product(geometries, [False, True], [1, 8]):
        conv = Filter(taps, stride, 2, dilation, 1, 1)
        shape = conv_plan.ConvShape(conv, 8, 64, 4096, last, last, aligned, aligned, not last and taps <= 32, 2, 132)
        for plan in [conv_plan.plan_conv(shape), *[conv_plan.plan_weight_gradient(shape)] * (taps <= 64)]:
            assert plan.loads(conv) * plan.chunk <= 96, (conv, plan)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["dense", "nhwc"])
@pytest.mark.parametrize(("taps", "stride", "dilation"), [(65, 5, 1), (40, 23, 7)])
def test_long_strided_filters_make_short_kernels(triton, taps, stride, dilation, layout):
    def fn(x, weight, bias):
        return F.conv1d(x, weight, bias, stride, taps * dilation, dilation, 2)

    x, *rest = conv_operands((1, 2, 40 * stride), (2, 1, taps))
    assert longest_kernel(triton.check(fn, layout(x), *rest, grad=True)) < 1300


def test_a_long_run_with_a_gate_before_it_and_a_norm_after_it_stays_one_small_kernel(triton):
    def fn(x, weight, bias, gate, scale):
        return (F.conv1d(x * gate, weight, bias, padding=15, groups=3) * scale + gate).relu()

    x, *rest = conv_operands((2, 3, 45), (3, 1, 31))
    run = triton.check(fn, channels_last(x), *rest, channels_last(x.flip(2)), torch.randn(3, 1).sign())
    assert run.kernels == [1]
    assert (run.code.count("tl.load(") + run.code.count("tl.store(")) * longest_kernel(run) < 150_000


def test_a_norm_and_a_residual_still_fuse_into_a_global_pool(triton):
    def fn(x, residual, *statistics):
        return (F.batch_norm(x, *statistics) + residual).relu().mean((2, 3))

    statistics = [torch.rand(6) + 0.5 for _ in range(4)]
    assert triton.check(fn, torch.randn(2, 6, 7, 7), torch.randn(2, 6, 7, 7), *statistics).kernels == [1]


def test_long_neighbours_are_not_spelled_out_for_each_step(triton):
    def chain(x):
        for number in range(9):
            x = (x + number).tanh()
        return x

    def fn(x, weight, bias):
        filtered = F.conv1d(chain(x), weight, bias, 8, 0, 1, 2)
        return (
            chain(chain(chain(chain(filtered)))),
            indexed_max_pool(chain(chain(x[None] * 2)), (1, 3))[0],
            safe_softmax(x, 2),
        )

    x, *rest = conv_operands((1, 2, 600), (2, 1, 31), torch.float64)
    assert longest_kernel(triton.check(fn, channels_last(x), *rest)) < 1500


@pytest.mark.parametrize(
    ("size", "stride", "dilation"), [((1, 2, 100), 1, 500_000), ((1, 2, 100), 500_000, 1), ((1, 2, 70_000), 2, 500_000)]
)
def test_cpp_makes_no_copy_as_long_as_a_dilation_or_a_stride(cpp, size, stride, dilation):
    def fn(x, weight, bias):
        return F.conv1d(x, weight, bias, stride, dilation, dilation, size[1])

    run = cpp.check(fn, *conv_operands(size, (2, 1, 3), torch.bfloat16), grad=size[2] == 100)
    allocations = re.findall(r"empty_strided_cpu\((\(.*?\)), ", run.code)
    assert max(math.prod(ast.literal_eval(shape)) for shape in allocations) <= 4 * math.prod(size)
    assert "Depthwise<" not in run.code


@pytest.mark.slow
def test_cpp_does_not_tile_two_axes_of_a_max_pool_that_is_fused_into_a_norm(cpp):
    def fn(x):
        pooled = F.max_pool2d(x, 3, 2, 1)
        return F.layer_norm(pooled, pooled.shape[-1:], eps=0.1)

    run = cpp.check(fn, torch.randn(3, 2, 38, 42), grad=True, dynamic=True)
    assert "transpose_mxn" not in run.code
