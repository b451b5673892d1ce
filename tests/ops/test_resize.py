"""``F.interpolate``, with its gradients."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from inductor_ext import generated_code
from inductor_ext._core.decisions import Choice, collecting_decisions
from tests.support.harness import INF, NAN, channels_last, deterministic_mode, evaluate, layout_of

# Each holds the size of the input, and the arguments.
RESIZES = {
    "bilinear_x2": ((2, 4, 6, 8), {"scale_factor": 2, "mode": "bilinear"}),
    "bilinear_x4_odd": ((1, 3, 3, 5), {"size": (12, 20), "mode": "bilinear"}),
    "bilinear_half": ((1, 4, 9, 16), {"scale_factor": 0.5, "mode": "bilinear"}),
    "bilinear_corners": ((2, 4, 5, 7), {"size": (10, 14), "mode": "bilinear", "align_corners": True}),
    "bilinear_mixed": ((1, 2, 11, 3), {"size": (4, 31), "mode": "bilinear"}),
    "bilinear_factor": ((1, 2, 7, 9), {"scale_factor": (1.7, 0.6), "mode": "bilinear"}),
    "bilinear_from_one": ((2, 4, 1, 1), {"size": (9, 70), "mode": "bilinear", "align_corners": True}),
    "bilinear_to_one": ((1, 2, 5, 6), {"size": (1, 1), "mode": "bilinear", "align_corners": True}),
    "bicubic_x2": ((1, 4, 5, 8), {"scale_factor": 2, "mode": "bicubic"}),
    "bicubic_x4_tiny": ((1, 2, 1, 2), {"scale_factor": 4, "mode": "bicubic"}),
    "bicubic_half": ((1, 2, 10, 7), {"scale_factor": 0.5, "mode": "bicubic"}),
    "bicubic_corners": ((1, 2, 4, 9), {"size": (7, 5), "mode": "bicubic", "align_corners": True}),
    "nearest_x2": ((2, 4, 4, 8), {"scale_factor": 2}),
    "nearest_odd": ((1, 4, 26, 2), {"size": (22, 82)}),
    "exact_quarter": ((1, 2, 9, 16), {"scale_factor": 0.25, "mode": "nearest-exact"}),
    "exact_odd": ((1, 4, 13, 3), {"size": (24, 140), "mode": "nearest-exact"}),
    "linear": ((2, 3, 17), {"size": 40, "mode": "linear"}),
    "nearest_1d": ((2, 3, 10), {"scale_factor": 3}),
    "trilinear_x2": ((1, 2, 3, 4, 4), {"scale_factor": 2, "mode": "trilinear"}),
    "trilinear_odd": ((1, 2, 3, 5, 4), {"size": (5, 5, 3), "mode": "trilinear", "align_corners": True}),
    "antialiased_linear": ((1, 3, 20, 31), {"size": (7, 6), "mode": "bilinear", "antialias": True}),
    "antialiased_cubic": ((1, 2, 40, 6), {"size": (2, 11), "mode": "bicubic", "antialias": True}),
    "antialiased_corners": (
        (1, 2, 9, 8),
        {"size": (1, 4), "mode": "bicubic", "antialias": True, "align_corners": True},
    ),
}


def check(target, fn, *args, grad=True, **kwargs):
    """Compares with eager on the CPU in the same type, because float64 has other sources than float32."""
    run = target.run(fn, *args, grad=grad, **kwargs)
    expected = evaluate(fn, [each.detach().clone() for each in args], grad)
    torch.testing.assert_close([each.cpu() for each in run.outputs], expected, equal_nan=True, atol=1e-5, rtol=1e-5)
    for got, like in zip(run.outputs, evaluate(fn, target.place(*args), grad=False)):
        assert layout_of(got) == layout_of(like)
    return run


@pytest.mark.sampled(
    cpp="bilinear_(x2|factor)|bicubic_corners|odd|linear$", sycl="bilinear_factor|antialiased_cubic|exact_odd"
)
@pytest.mark.parametrize("name", RESIZES)
def test_values_and_gradients(any_target, name):
    size, options = RESIZES[name]
    x = torch.randn(size)
    check(any_target, lambda *inputs: [F.interpolate(each, **options) for each in inputs], x, channels_last(x))


@pytest.mark.slow
@pytest.mark.sampled(cpp="bfloat16", sycl="float64")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_types(any_target, dtype):
    """The scales are exact in float32, so that float64 has the same sources."""

    def fn(x, y):
        return F.interpolate(x, scale_factor=2, mode="bilinear"), F.interpolate(y, (8, 8), mode="bicubic")

    x = (torch.randn(2, 8, 6, 10) * 8).round().to(dtype)
    any_target.check(fn, x, channels_last(x), grad=True)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_the_sources_of_a_long_axis_are_those_of_eager(any_target, mode):
    check(any_target, lambda x: F.interpolate(x, 5003, mode=mode), torch.randn(1, 1, 3001))


def test_the_linear_sources_of_a_long_axis_are_rounded_once(any_target):
    """Rounding a source twice would move a weight by 1e-4 here.

    The reference is eager's kernel for channels last, because in torch 2.16 the CPU's other kernel does round twice.
    """

    def with_channels_last(x):
        return F.interpolate(channels_last(x[:, :, None].expand(1, 8, 1, -1)), (1, 5003), mode="bilinear")[:, :1, 0]

    x = torch.randn(1, 1, 3001)
    run = any_target.run(lambda x: F.interpolate(x, 5003, mode="linear"), x, grad=True)
    expected = evaluate(with_channels_last, [x], grad=True)
    torch.testing.assert_close([each.cpu() for each in run.outputs], expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_a_nearest_resize_picks_the_pixels_of_the_kernel_that_eager_runs(target, mode, dtype):
    """For these sizes, a CPU's two kernels pick different pixels. Both the layout and the result's size choose one."""

    def fn(x, y):
        return [F.interpolate(each, size, mode=mode) for each in (x, y) for size in ((22, 82), (23, 141))]

    x = torch.randn(1, 4, 26, 2, dtype=dtype)
    for got, want in zip(target.run(fn, x, channels_last(x)).outputs, fn(*target.place(x, channels_last(x)))):
        assert torch.equal(got, want)


@pytest.mark.slow
@pytest.mark.sampled(cpp="nearest-2|bilinear", interpreter="nearest-2|bi")
@pytest.mark.parametrize(
    ("mode", "rank", "antialias"),
    [
        *((mode, rank, False) for mode in ("nearest", "nearest-exact") for rank in (1, 2, 3)),
        *((mode, 2, antialias) for mode in ("bilinear", "bicubic") for antialias in (False, True)),
        ("linear", 1, False),
        ("trilinear", 3, False),
    ],
)
def test_a_factor_that_keeps_or_doubles_a_size_counts_where_it_does_in_eager(target, mode, rank, antialias):
    def fn(x):
        factors = [1.15] * rank, [*[2.5] * (rank - 1), 1.15], [2.15] * rank
        return [F.interpolate(x, scale_factor=each, mode=mode, antialias=antialias) for each in factors]

    x = torch.randn(1, 2, *[6] * rank)
    # A GPU's eager gradient ignores some of these factors that its forward obeys, and the other way round.
    grad = target.device == "cpu"
    torch.testing.assert_close(target.run(fn, x, grad=grad).outputs, evaluate(fn, target.place(x), grad))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(8, 16), (7, 9)], ids=["doubled", "odd"])
def test_an_infinity_or_a_nan_reaches_the_outputs_that_it_reaches_in_eager(triton, mode, size):
    x = torch.randn(1, 4, 4, 8)
    x[0, 0, 1, 1], x[0, 1, 0, 0], x[0, 2, 3, 7], x[0, 3, 2, 6] = INF, -INF, INF, NAN
    check(triton, lambda x: F.interpolate(x, size, mode=mode), x, grad=False)


@pytest.mark.slow
@pytest.mark.sampled(cpp="size|factor", sycl="size")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, like: F.interpolate(x, like.shape, mode="bilinear"),
        lambda x, like: F.interpolate(x, like.shape, mode="bicubic", align_corners=True),
        lambda x, like: F.interpolate(x, like.shape, mode="bilinear", antialias=True),
        lambda x, like: F.interpolate(x, like.shape),
        lambda x, like: F.interpolate(x, scale_factor=2, mode="bicubic"),
    ],
    ids=["size", "corners", "antialiased", "nearest", "factor"],
)
def test_one_graph_serves_other_sizes_and_ratios(any_target, fn):
    compiled = any_target.compile(fn, dynamic=True)
    for number, (size, resized) in enumerate(
        [((2, 3, 9, 12), (13, 5)), ((3, 2, 2, 31), (40, 3)), ((2, 2, 8, 5), (8, 10))]
    ):
        args = torch.randn(size), torch.zeros(resized, dtype=torch.bool)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            got = evaluate(compiled, any_target.place(*args), grad=True)
        torch.testing.assert_close([each.cpu() for each in got], evaluate(fn, args, grad=True), atol=1e-5, rtol=1e-5)


def test_neighbours_fuse_into_one_kernel(triton):
    def fn(x, scale, skip):
        return (F.interpolate(F.relu(x * scale), scale_factor=2, mode="bilinear") + skip).sigmoid()

    run = check(triton, fn, torch.randn(2, 4, 6, 8), torch.randn(4, 1, 1), torch.randn(2, 4, 12, 16), grad=False)
    assert (run.kernels, run.tile_kernels) == ([1], ["linear resize"])


def test_several_nearest_resizes_share_the_kernel_that_adds_them(triton):
    def fn(x, y):
        return F.interpolate(x, scale_factor=2) + F.interpolate(y, scale_factor=4)

    assert check(triton, fn, torch.randn(2, 4, 4, 4), torch.randn(2, 4, 2, 2), grad=False).kernels == [1]


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["contiguous", "last"])
def test_the_kernels_write_straight_into_a_cat(triton, layout):
    def fn(x, y, z):
        return torch.cat(
            [F.interpolate(x, (8, 8), mode="bilinear").relu(), F.interpolate(y, (8, 8)), F.max_pool2d(z, 2)], 1
        )

    run = check(triton, fn, *(layout(torch.randn(2, 4, side, side)) for side in (4, 2, 16)))
    forward = run.graphs[0]
    assert len(re.findall(r"empty_strided\w+\(.*float32", forward)) == 1
    assert run.kernels[0] == 3


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_the_gradient_has_no_atomics_and_deterministic_mode_changes_no_kernel(triton, mode):
    def kernels():
        run = triton.run(lambda x: F.interpolate(x, (9, 14), mode=mode), torch.randn(1, 2, 4, 5), grad=True)
        assert "atomic_add(" not in run.code and not run.fallbacks
        return run.kernels, run.tile_kernels

    usual = kernels()
    with deterministic_mode():
        assert kernels() == usual


@pytest.mark.parametrize("options", [{}, {"mode": "bilinear"}, {"mode": "bicubic", "antialias": True}], ids=str)
def test_bytes_get_the_values_of_eager(cpp, options):
    x = torch.randint(256, (1, 3, 9, 11), dtype=torch.uint8)
    cpp.check(lambda x: F.interpolate(x, (14, 6), **options), x)


def test_bytes_in_a_nearest_kernel(triton):
    triton.check(lambda x: F.interpolate(x, scale_factor=2), torch.randint(256, (1, 3, 4, 16), dtype=torch.uint8))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.interpolate(x.int(), (5, 7), mode="bilinear"),
        lambda x: F.interpolate(x.long(), (5, 7)),
        lambda x: F.interpolate(x, (0, 7), mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, scale_factor=0.1),
        lambda x: F.interpolate(x[:, :0], (5, 7), mode="bicubic"),
    ],
    ids=["int32", "int64", "no rows", "tiny factor", "no channels"],
)
def test_what_eager_rejects_gets_its_error(target, fn):
    x = torch.randn(1, 2, 3, 4)
    with pytest.raises(RuntimeError) as expected:
        fn(*target.place(x))
    with pytest.raises(RuntimeError, match=re.escape(str(expected.value))):
        target.run(fn, x)


def test_an_empty_batch(target):
    check(target, lambda x: F.interpolate(x, (5, 7), mode="bilinear"), torch.randn(0, 2, 3, 4))


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap], ids=["grad", "vmap"])
def test_a_resize_under_a_transform_is_right(cpp, transform):
    def total(x):
        return F.interpolate(x.view(-1, 1, 3, 4), scale_factor=2, mode="bilinear").square().sum()

    check(cpp, transform(total), torch.randn(2, 3, 4), grad=False)


def test_a_checkpointed_resize_is_computed_again(triton):
    def fn(x):
        return checkpoint(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear").sin(), x, use_reentrant=False)

    run = check(triton, fn, torch.randn(1, 2, 4, 4))
    assert sorted(run.tile_kernels) == ["linear resize", "linear resize", "linear resize gradient"]


def test_stock_keeps_its_own_decomposition(cpp):
    def fn(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    x = torch.randn(1, 2, 4, 4)
    assert "_unsafe_index" not in cpp.run(fn, x).code
    assert "_unsafe_index" in cpp.run(fn, x, backend="inductor").code
    assert "_unsafe_index" in cpp.run(fn, x, options={"ext.disable": "resize"}).code


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_a_disabled_resize_is_recorded_once(cpp, antialias, grad):
    def fn(x):
        return F.interpolate(x, (3, 5), mode="bilinear", antialias=antialias)

    with collecting_decisions() as decisions:
        cpp.compile(fn, options={"ext.disable": "resize"})(torch.randn(1, 2, 4, 4, requires_grad=grad))
    forward = [each for each in decisions if "backward" not in str(each.op)]
    assert [(each.family, each.choice) for each in forward] == [("resize", Choice.STOCK)]


def test_a_producer_with_many_loads_gets_a_buffer_before_a_kernel_with_many_taps():
    def fn(*parts):
        return F.interpolate(sum(parts), (9, 7), mode="bicubic", antialias=True)

    code = generated_code(fn, *torch.randn(6, 4, 8, 90, 80))
    assert max(kernel.count("tl.load(") for kernel in code.split("def triton_")) < 200
