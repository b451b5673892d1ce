"""The SYCL generator on what real graphs hold around our ops. A build takes seconds, so each graph holds many."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import ir

from inductor_ext.codegen.sycl import scheduling
from inductor_ext.codegen.sycl.kernel import SyclKernel
from tests.support.harness import (
    FLOATS,
    INF,
    NAN,
    avg_pool,
    channels_last,
    conv_operands,
    evaluate,
    indexed_max_pool,
    max_pool,
    safe_softmax,
    with_specials,
)

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def map_as_for_an_xpu(monkeypatch):
    monkeypatch.setattr(scheduling, "SyclKernel", lambda nodes, device: SyclKernel(nodes, torch.device("xpu")))


@pytest.fixture(params=["cpu", "as for an xpu"])
def mapped(request, sycl, monkeypatch):
    """An XPU's kernels have other mappings and int32 indices. The CPU device can run those too."""
    if request.param != "cpu":
        map_as_for_an_xpu(monkeypatch)
    return sycl


def check_all_in_sycl(sycl, fn, *args, **kwargs):
    run = sycl.check(fn, *args, **kwargs)
    assert run.generators == {"sycl"}
    return run


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_math(sycl, dtype):
    unary = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor isinf isnan lgamma log
        log10 log1p log2 neg reciprocal relu round rsqrt sigmoid signbit sin sinh sqrt square tan tanh trunc"""
    binary = "add sub mul div atan2 copysign fmod hypot maximum minimum pow remainder eq ne lt le gt ge logical_xor"

    def fn(a, b):
        return [getattr(torch, op)(a) for op in unary.split()], [getattr(torch, op)(a, b) for op in binary.split()]

    values = torch.tensor([0.0, -0.0, 0.5, -0.75, 1, -1, 1.5, 2.5, -3.25, 7, 2**-14, INF, -INF, NAN], dtype=dtype)
    check_all_in_sycl(sycl, fn, *torch.cartesian_prod(values, values).T.contiguous())


def test_casts_between_all_types(sycl):
    dtypes = [torch.bool, *INTEGERS, *FLOATS]

    def fn(*xs):
        return [x.to(dtype) for x in xs for dtype in dtypes if dtype != x.dtype], xs[-3].view(torch.int16) + 1

    values = torch.tensor([0, 0.4, 1, 1.00390625, 1.01171875, 2.5, 100.7, 127])
    args = [values.to(dtype) for dtype in dtypes]
    run = sycl.run(fn, *args)
    torch.testing.assert_close(run.outputs, evaluate(fn, args, grad=False), rtol=0, atol=0)
    assert run.generators == {"sycl"}


def reductions(x, dim):
    return [op(x, dim) for op in (torch.sum, torch.amax, torch.amin, torch.argmax, torch.argmin)], (x > 2).any(dim)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_reductions_in_each_mapping(mapped, request, dynamic):
    def fn(*xs):
        return [reductions(x, dim) for x, dim in zip(xs, (1, 0, 1, 1))], torch.var_mean(xs[2], 1), xs[2].cos().prod(1)

    short, long = with_specials(torch.randn(37, 45), 0.01), with_specials(torch.randn(2, 5003).double(), 0)
    whole_numbers = torch.randint(-99, 99, (5, 70), dtype=torch.int8)
    code = check_all_in_sycl(mapped, fn, short, short.clone(), long, whole_numbers, dynamic=dynamic).code
    assert "One work-item for each row" in code
    assert "One sub-group for each row" in code
    assert ("One work-group for each row" in code) == ("xpu" in request.node.name)


def test_each_lane_counts_its_own_trips_through_nested_loops(mapped):
    def fn(x):
        return torch.var_mean(x, (0, 2)), x[:, :, :1].expand(x.shape).sum((0, 2))

    check_all_in_sycl(mapped, fn, torch.randn(40, 3, 300, dtype=torch.float64))


def test_complements_of_integer_extremes_in_a_partial_group(sycl):
    """Intel's CPU driver has a pass that miscompiles these with AVX-512. See ``cpu_builder``."""

    def fn(*xs):
        return [(torch.maximum(x.amax(1), ~x.amax(1)), torch.minimum(x.amin(1), -1 - x.amin(1))) for x in xs]

    narrow, wide = torch.randint(-99, -1, (3, 11), dtype=torch.int32), torch.randint(1, 99, (19, 11))
    check_all_in_sycl(sycl, fn, narrow, wide)


@pytest.mark.parametrize("parts", [1, 11])
def test_the_gradient_of_a_large_global_max_pool_as_for_an_xpu(sycl, monkeypatch, parts):
    """On a GPU, Inductor may also split a long row. Here two work-items then combine the parts, in a partial group."""

    def num_splits(device, result_dtype, dtype, term, size, over, kind, length, *rest, **named):
        return ir.ReductionHint.INNER, parts if length == 300 * 300 else 1

    map_as_for_an_xpu(monkeypatch)
    monkeypatch.setattr(ir.Reduction, "num_splits", staticmethod(num_splits))
    run = check_all_in_sycl(sycl, lambda x: max_pool(x, (1, 1)), torch.randn(1, 2, 300, 300), grad=True)
    assert f"One {'work-group' if parts == 1 else 'work-item'} for each row" in run.graphs[0]


@pytest.mark.parametrize("dim", [-1, 1])
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_masked_softmax_is_one_kernel_with_no_scratch(mapped, dim, dynamic):
    def fn(x, hidden):
        return safe_softmax((x * 0.125).masked_fill(hidden, -INF), dim)

    hidden = torch.rand(2, 1, 19, 45) < 0.3
    hidden[:, :, 3] = True
    run = check_all_in_sycl(mapped, fn, torch.randn(2, 20, 19, 45).bfloat16(), hidden, dynamic=dynamic)
    assert run.kernels == [1]
    assert run.code.count("= empty_strided_cpu(") == 1


def test_pools_put_lanes_along_whatever_is_contiguous(mapped, request):
    def fn(planes, pixels):
        return avg_pool(planes, (1, 1)), indexed_max_pool(pixels, (2, 3))

    code = check_all_in_sycl(mapped, fn, torch.randn(2, 32, 19, 21), channels_last(torch.randn(2, 32, 19, 21))).code
    assert "ext::share_out<16>(lane, 399," in code
    assert ("items=(1, 384)" if "xpu" in request.node.name else "items=(12, 32)") in code


def test_the_target_holds_for_one_compile_alone(sycl, cpp):
    x = torch.randn(5, requires_grad=True)
    waiting = sycl.compile(torch.sin)(x)
    assert cpp.run(torch.cos, x, grad=True, backend="inductor").generators == {"cpp"}
    assert cpp.run(torch.cos, x).generators == {"cpp"}
    _, (backward,) = torch._inductor.utils.run_and_get_code(waiting.sum().backward)
    assert "sycl_fused" in backward


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        layers = [nn.Conv2d(channels, channels, 3, padding=1, bias=False), nn.BatchNorm2d(channels)]
        self.path = nn.Sequential(*layers, nn.ReLU(), nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels))

    def forward(self, x):
        return (x + self.path(x)).relu()


def resnet():
    stem = [nn.Conv2d(3, 16, 7, 2, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)]
    return nn.Sequential(*stem, Residual(16), *head), torch.randn(4, 3, 40, 40)


def transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(50, 32), layer, nn.Flatten(), nn.Linear(32 * 20, 10)), torch.randint(50, (4, 20))


@pytest.mark.slow
@pytest.mark.parametrize("build", [resnet, transformer])
def test_models_train_with_every_fused_kernel_in_sycl(sycl, build):
    model, batch = build()
    names, weights = zip(*model.named_parameters())

    def loss(buffers, *weights):
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            logits = torch.func.functional_call(model, (dict(zip(names, weights)), buffers), batch)
        return F.cross_entropy(logits, torch.arange(4))

    def train(fn):
        buffers, *own = sycl.place(dict(model.named_buffers()), *weights)
        value = fn(buffers, *(each.requires_grad_() for each in own))
        return value, buffers, torch.autograd.grad(value, own)

    got, graphs = torch._inductor.utils.run_and_get_code(train, sycl.compile(loss))
    torch.testing.assert_close(got, train(loss))
    assert [("sycl_fused" in graph, "cpp_fused" in graph) for graph in graphs] == [(True, False)] * 2


def test_a_masked_load_of_one_address_for_all_lanes_is_made(sycl):
    """Each lane is a tap of the weight's gradient, and only the centre tap meets the image's one pixel."""

    def fn(x, weight, bias):
        return F.conv2d(F.pad(x, (2, 0, 0, 1)), weight, bias, 1, 6, 3)

    operands = [conv_operands((2, 1, 1, 1), (3, 1, 5, 5), dtype) for dtype in (torch.float32, torch.float16)]
    for x, *_ in operands:
        x.fill_(1)
    run = sycl.check(lambda *each: [fn(*args) for args in each], *operands, grad=True, dynamic=True)
    assert "load_in_each_lane" in run.code
