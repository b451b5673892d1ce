"""The shaders of the Vulkan target: its own math, its mappings, and its matrix products."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code

from inductor_ext.codegen.clike import gpu_mapping, host_math
from inductor_ext.codegen.vulkan import device, tiled_product
from tests.codegen.test_clike_kernels import check_all_in
from tests.codegen.test_sycl_kernels import INTEGERS, reductions
from tests.support.harness import (
    INF,
    NAN,
    avg_pool,
    channels_last,
    conv_operands,
    evaluate,
    safe_softmax,
    with_specials,
)

HALF_AND_SINGLE = pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
STATIC_AND_DYNAMIC = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
UNARY = """abs ceil cos erf exp exp2 expm1 floor isinf isnan log log10 log1p log2 neg reciprocal relu round rsqrt
    sigmoid sign signbit sin sqrt square tan tanh trunc"""


def exact(*shape, dtype=torch.float32):
    """Short binary fractions, whose sums of products are exact in any order."""
    return (torch.randn(shape) * 4).round().to(dtype) / 8


def check_on_device(vulkan, fn, *args, **kwargs):
    run = check_all_in(vulkan, fn, *args, **kwargs)
    assert not run.fallbacks
    assert "extern_kernels." not in run.code
    return run


@pytest.fixture(params=["as probed", "without the fast forms"])
def any_device(request, vulkan, monkeypatch):
    """A GPU also runs the forms that the prelude has for devices which do no more than Vulkan demands."""
    opened = device.opened("")
    if request.param != "as probed":
        monkeypatch.setattr(opened, "_traits", dict.fromkeys(opened._traits, False))
        monkeypatch.setattr(opened, "pipeline", functools.cache(opened._built))
    return vulkan


@HALF_AND_SINGLE
def test_float_math_on_special_values(any_device, dtype):
    binary = "add sub mul div copysign fmod maximum minimum pow remainder eq ne lt le gt ge logical_xor logical_and"

    def fn(a, b):
        identities = [a - a, a / a, a == a, a != a, a.bool()]
        if torch.__version__ >= "2.14":  # Torch 2.11 turns these into zeros in its own graph passes.
            identities += [a * 0, 0 / a]
        return (
            [getattr(torch, op)(a) for op in UNARY.split()],
            [getattr(torch, op)(a, b) for op in binary.split()],
            identities,
        )

    values = torch.tensor([0.0, -0.0, 0.5, -0.75, 1, -1, 1.5, 2.5, -3.25, 7, -3, 2**-14, INF, -INF, NAN], dtype=dtype)
    check_on_device(any_device, fn, *torch.cartesian_prod(values, values).T.contiguous())


def test_the_driver_folds_no_special_value_away(vulkan):
    def fn(x, index, flag):
        picked = x[index].masked_fill(flag, -INF)[:, None]
        return picked.softmax(1), x * flag, x * torch.where(flag, 1.0, 0.0), x / x.roll(len(x)), x * flag.int()

    x, flag = torch.tensor([INF, NAN, 0, 1] * 2), torch.arange(8) < 4
    check_on_device(vulkan, fn, x, torch.arange(8), flag)


def test_functions_are_precise_relative_to_their_results_over_the_whole_range(any_device):
    names = "cos exp exp2 expm1 log log10 log1p log2 rsqrt sigmoid sin sqrt tan tanh"
    functions = {name: getattr(torch, name) for name in names.split()}
    functions |= {
        "pow": lambda x: x.abs().pow(x.new_tensor(-1.25)),
        "fmod": lambda x: x.fmod(0.75),
        "div": lambda x: 3 / x,
    }
    x = torch.logspace(-28, 28, 20_000) * (torch.rand(20_000).round() * 2 - 1)
    run = any_device.run(lambda x: [fn(x) for fn in functions.values()], x)
    wanted = {name: fn(x.double()).float() for name, fn in functions.items()}
    torch.testing.assert_close(dict(zip(functions, run.outputs)), wanted, rtol=1.3e-6, atol=1e-37, equal_nan=True)


def test_whole_quotients_and_roots_are_exact(any_device):
    a, b = torch.cartesian_prod(torch.arange(1.0, 300), torch.arange(1.0, 300)).T.contiguous()
    run = any_device.run(lambda product, square, b: (product / b, product // b, square.sqrt()), a * b, a * a, b)
    assert all(torch.equal(each, a) for each in run.outputs)


def test_floats_round_to_half_as_in_eager(any_device):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).float()
    ties = (halves[1:] + halves[:-1]) / 2
    x = torch.cat([halves, ties, ties.nextafter(2 * ties), torch.tensor([65519.9, 65520, -1e30, 1e-30])])
    (got,) = any_device.run(lambda x: x.half(), x).outputs
    torch.testing.assert_close(got, x.half(), rtol=0, atol=0, equal_nan=True)


def test_casts_between_all_types(vulkan):
    dtypes = [torch.bool, *INTEGERS, torch.float16, torch.float32]

    def fn(*xs):
        views = xs[-2].view(torch.int16) + 1, xs[-1].view(torch.int32) + 1, (xs[3] + 15360).view(torch.float16)
        return [x.to(dtype) for x in xs for dtype in dtypes if dtype != x.dtype], views

    args = [torch.tensor([0, 0.4, 1, 1.00048828125, 1.00146484375, 2.5, 100.7, 127]).to(dtype) for dtype in dtypes]
    run = vulkan.run(fn, *args)
    torch.testing.assert_close(run.outputs, evaluate(fn, args, grad=False), rtol=0, atol=0)
    assert run.generators == {"vulkan"}


def test_a_widened_integer_compares_with_a_constant(vulkan):
    """Mesa 22.3 gets this wrong if it sees the widening."""
    check_on_device(
        vulkan, lambda x: (x.long() >= 0, x.argmax(1) < 3), torch.randint(-9, 9, (7, 20), dtype=torch.int32)
    )


def test_a_sign_is_copied_after_a_reduction(vulkan):
    """Mesa 22.3's software device gave an erf of zero here."""
    check_on_device(vulkan, lambda a, b: F.gelu(a.sum() / b.sum()), torch.full((64,), 1046.0), torch.full((64,), 673.0))


@STATIC_AND_DYNAMIC
def test_scores_that_two_generators_could_round_differently_are_stored(vulkan, dynamic):
    x = torch.zeros(5, 3, 19, dtype=torch.bfloat16).index_fill(2, torch.arange(1, 19), 1)
    vulkan.check(lambda x, scale: safe_softmax(x.float().cos() * scale, 2), x, torch.tensor(-1e12), dynamic=dynamic)


def test_the_mean_of_nothing_is_nan_and_a_symbolic_count_may_be_a_float(vulkan):
    vulkan.check(lambda x: x.mean(0), torch.empty(0, 4, 13))
    check_on_device(vulkan, lambda x: x[:, 9:].var(1, correction=0), exact(3, 50), dynamic=True)


@STATIC_AND_DYNAMIC
def test_reductions_in_each_mapping(vulkan, dynamic):
    def fn(short, long, narrow, whole):
        each = reductions(short, 1), reductions(short.T.contiguous(), 0), reductions(long, 1), reductions(narrow, 1)
        return each, reductions(whole, 1), torch.var_mean(long, 1), short.cos().prod(1), (short > 0).amin(1)

    args = with_specials(torch.randn(37, 145), 0.002), exact(2, 5003), with_specials(torch.randn(50, 9), 0.02)
    code = check_all_in(vulkan, fn, *args, torch.randint(-99, 99, (5, 70), dtype=torch.int8), dynamic=dynamic).code
    assert all(f"One {owner} for each row" in code for owner in ("work-item", "sub-group", "work-group"))


def test_columns_are_reduced_by_interleaved_lanes_or_in_vectors(vulkan, monkeypatch):
    x = with_specials(torch.randn(3, 70, 44), 0.002)
    assert "let lane = index_t(member / " in check_on_device(vulkan, lambda x: safe_softmax(x, 1), x).code
    monkeypatch.setattr(gpu_mapping, "_BUSY_ITEMS", 8)
    assert "One work-item for each 4 rows" in check_on_device(vulkan, reductions, x, 1).code


def test_few_long_rows_are_split(vulkan):
    assert (
        check_on_device(vulkan, lambda x: safe_softmax(x, 1), with_specials(torch.randn(2, 70_001), 0)).kernels[0] > 2
    )


@pytest.mark.slow
def test_a_row_that_grows_is_not_cut_short(vulkan):
    """Mesa's device leaves a loop after 65,535 iterations, so the graph has to be compiled again, or go to the CPU."""
    compiled = vulkan.compile(lambda x: x.argmax(1), dynamic=True)
    for length in (20, 600_000, 5_000_000):
        assert compiled(torch.arange(2.0 * length).view(2, -1)).tolist() == [length - 1] * 2


def test_symbolic_indices_are_int32_until_they_could_overflow(vulkan):
    compiled = vulkan.compile(lambda x: avg_pool(x, (1, x.shape[-1] - 1)), dynamic=True)
    inputs = [torch.randn(1, 2, length) for length in (100, 300, 70_000)]
    results, graphs = run_and_get_code(lambda: list(map(compiled, inputs)))
    torch.testing.assert_close(results, [avg_pool(x, (1, x.shape[-1] - 1)) for x in inputs])
    assert ["alias index_t = i64" in graph for graph in graphs] == [False, True]


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 641, 2**16 + 1, 2**30 + 1, 2**31 - 1])
def test_the_reciprocal_of_a_size_divides_exactly(divisor):
    shift, multiplier = divmod(host_math.reciprocal(divisor), 2**32)
    last = (2**31 - 1) // divisor * divisor
    for dividend in (0, divisor - 1, divisor, last - 1, last, 2**31 - 1):
        assert dividend * multiplier >> shift == dividend // divisor


@HALF_AND_SINGLE
@STATIC_AND_DYNAMIC
def test_vectors_that_cross_rows_or_transpose(vulkan, dtype, dynamic):
    def fn(*xs):
        return [(F.pad(x, (1, 2))[..., 1:] + x[..., :1], x.mT.contiguous(), x.repeat_interleave(2, 2)) for x in xs]

    shapes = [(2, 5, 3), (3, 17, 21), (2, 24, 19)] if dynamic else [(2, 5, 3), (3, 17, 21), (2, 24, 19), (1, 18, 32)]
    check_on_device(vulkan, fn, *(exact(*shape, dtype=dtype) for shape in shapes), dynamic=dynamic)


@HALF_AND_SINGLE
def test_a_conv1d_loads_and_stores_whole_vectors(vulkan, dtype):
    def fn(x, weight, bias):
        return F.conv1d(x, weight, bias, padding=3, groups=6)[..., :-3].relu()

    run = check_on_device(vulkan, fn, *conv_operands((2, 6, 64), (6, 1, 4), dtype))
    assert run.kernels == [1]
    assert run.code.count("= vectors0[") == 2
    assert "elements0[" not in run.code


@HALF_AND_SINGLE
@STATIC_AND_DYNAMIC
def test_matrix_products(vulkan, dtype, dynamic):
    def fn(x, weight, bias, a, b, ignored):
        narrow = x[0, :1] @ weight.T, x[0, :, :3] @ weight[:3, :9]
        scaled = torch.baddbmm(bias[:33], a.mT, b, alpha=0.5, beta=-2), torch.addmm(ignored, a[0].T, b[0], beta=0)
        return F.linear(x, weight, bias).relu(), narrow, scaled

    shapes = (2, 35, 50), (68, 50), (68,), (3, 19, 70), (3, 19, 33)
    args = *(exact(*shape, dtype=dtype) for shape in shapes), torch.full((33,), NAN, dtype=dtype)
    check_on_device(vulkan, fn, *args, dynamic=dynamic)


@pytest.mark.parametrize(("rows", "columns"), [(250, 120), (250, 60), (60, 250)])
def test_large_tiles_with_special_values(vulkan, monkeypatch, rows, columns):
    monkeypatch.setattr(tiled_product, "_ENOUGH_TILES", 1)
    run = check_on_device(vulkan, torch.mm, with_specials(torch.randn(rows, 21), 0.002), exact(21, columns))
    assert f"tile of {64 * (1 + (rows > 64))} x {64 * (1 + (columns > 64))}" in run.code


def test_a_convolution_fuses_with_its_norm_residual_and_activation(vulkan):
    def fn(x, weight, mean, variance):
        return (F.batch_norm(F.conv2d(x, weight, padding=1), mean, variance) + x).relu()

    x, weight = channels_last(exact(2, 16, 9, 11)), exact(16, 16, 3, 3)
    assert check_on_device(vulkan, fn, x, weight, torch.randn(16), torch.rand(16) + 1).kernels == [1]


CONVOLUTIONS = {
    "1d grouped": (lambda: nn.Conv1d(36, 45, 5, stride=2, padding=4, dilation=2, groups=3), (2, 36, 40)),
    "2d stem": (lambda: nn.Conv2d(3, 16, 7, stride=2, padding=3, bias=False), (2, 3, 19, 22)),
    "2d narrow groups": (lambda: nn.Conv2d(8, 12, (3, 2), padding=(1, 0), groups=4), (1, 8, 9, 10)),
    "3d": (lambda: nn.Conv3d(4, 9, (2, 3, 3), stride=(1, 2, 1), padding=1), (2, 4, 5, 7, 6)),
    "1d transposed": (lambda: nn.ConvTranspose1d(10, 8, 8, stride=4, padding=2), (2, 10, 13)),
    "2d transposed": (lambda: nn.ConvTranspose2d(8, 18, 3, 2, 1, output_padding=1, groups=2, dilation=2), (2, 8, 5, 6)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("form", ["static", pytest.param("dynamic", marks=pytest.mark.slow), "half, channels last"])
def test_dense_convolutions(vulkan, name, form):
    build, shape = CONVOLUTIONS[name]
    layer, dtype = build(), torch.float16 if "half" in form else torch.float32
    weights = {key: exact(*each.shape, dtype=dtype) for key, each in layer.named_parameters()}
    x = channels_last(exact(*shape, dtype=dtype)) if "last" in form else exact(*shape)
    run = vulkan.run(lambda *args: torch.func.functional_call(layer, *args), weights, x, dynamic=form == "dynamic")
    torch.testing.assert_close(
        run.outputs[0],
        torch.func.functional_call(layer.double(), {k: v.double() for k, v in weights.items()}, x.double()).to(dtype),
    )
    assert (run.generators, "extern_kernels." in run.code) == ({"vulkan"}, False)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.float16, True)], ids=str)
def test_sdpa_with_masks_dead_rows_and_shared_heads(vulkan, dtype, dynamic):
    def fn(q, k, v, visible):
        attend = F.scaled_dot_product_attention
        shared = attend(q, k[:, :2], v[:, :2], enable_gqa=True, scale=0.3)
        return attend(q, k, v, visible), attend(q, k, v, is_causal=True), attend(q[:, :, :1], k, v), shared

    visible = torch.rand(2, 1, 19, 23) < 0.7
    visible[:, :, 3] = False
    operands = (torch.randn(2, length, 4, 16, dtype=dtype).transpose(1, 2) for length in (19, 23, 23))
    run = check_on_device(vulkan, fn, *operands, visible, dynamic=dynamic)
    assert not run.outputs[0][:, :, 3].any()


def test_the_backward_of_sdpa_runs_on_the_cpu_from_the_shaders_results(vulkan):
    run = vulkan.check(F.scaled_dot_product_attention, *(torch.randn(2, 3, 17, 16) for _ in range(3)), grad=True)
    assert ["vulkan_fused" in graph for graph in run.graphs] == [True, False]
