"""Neighbours that reach our lowerings in an unusual form: plain-int sizes, constants, gathers, casts, empty tensors."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.support.harness import INF, avg_pool, channels_last, conv_operands, indexed_max_pool, max_pool, safe_softmax


def every_op(x, weight):
    """``x`` is (2, 4, rows, columns). Each op gets a tile kernel."""
    rows = x.flatten(2)
    return (
        avg_pool(x, (2, 3)),
        *indexed_max_pool(x, (2, 3)),
        safe_softmax(x, -1),
        F.conv1d(rows, weight[:4], groups=4),
        F.conv1d(rows[:, :1], weight, stride=5),
    )


SOURCES = {
    "int sizes after a replicated pad": lambda x, gain: F.pad(x, (1, 1, 0, 2), mode="replicate"),
    "int sizes after a roll": lambda x, gain: x.roll(2, 1)[..., 1::2] * 0.5,
    "one value for each sample": lambda x, gain: x * gain,
    "one scalar": lambda x, gain: gain[0, 0, 0, 0].expand_as(x),
    "a constant": lambda x, gain: torch.full_like(x, 0.75),
    "a scalar inside a concatenation": lambda x, gain: torch.cat([x, gain[0].expand(2, 4, 7, 1)], -1),
}


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_any_form_of_source_builds_and_is_right(triton, source, assert_builds):
    def fn(x, gain, weight):
        return every_op(SOURCES[source](x, gain), weight)

    run = triton.check(fn, torch.randn(2, 4, 7, 19), torch.randn(2, 1, 1, 1), torch.randn(16, 1, 3))
    assert len(run.tile_kernels) >= 3  # Stock computes the softmax of a constant at compile time.
    assert_builds(run.code)


def assert_bounds_checks_are_masked(run):
    checks = re.findall(r"^.*(?:index out of bounds|offenders\d+ = ).*", run.code, re.MULTILINE)
    assert checks
    assert all("xmask" in line for line in checks)


with_either_check = pytest.mark.parametrize("options", [{}, {"ext.disable": "index"}], ids=["our check", "stock's"])


@with_either_check
def test_a_gather_by_the_indices_of_a_pool_ignores_idle_lanes(triton, options):
    def fn(x, table):
        return table[indexed_max_pool(x, (2, 3))[1]], table[(safe_softmax(x, -1) * 50).long()]

    run = triton.check(fn, torch.randn(1, 3, 7, 9).double(), torch.randn(63), options=options)
    assert run.kernels == [2]
    assert_bounds_checks_are_masked(run)


INDICES_FROM_A_REDUCTION = {
    "the indices of a split pool": (lambda x: indexed_max_pool(x, (3,))[1], (1, 3, 400_000)),
    "the values of a split pool": (lambda x: max_pool(x, (1,)).long(), (1, 11, 100_000)),
    "a softmax over a middle axis": (lambda x: (x.softmax(1).amax(1, keepdim=True) * 3).long(), (3, 8, 7)),
    "stock's own minimum": (lambda x: x.long().amin(-1, keepdim=True), (1, 11, 24)),
}


@pytest.mark.slow
@pytest.mark.parametrize("source", INDICES_FROM_A_REDUCTION)
@with_either_check
def test_an_index_from_a_reduction_ignores_idle_rows(triton, source, options):
    """A row past the end of the tensor holds the reduction's initial value, which is far out of bounds."""
    indices, size = INDICES_FROM_A_REDUCTION[source]
    run = triton.check(lambda x, table: table[indices(x)], torch.randn(size), torch.randn(400_000), options=options)
    assert_bounds_checks_are_masked(run)


def weighted_values(scores, values):
    """A C++ reduction of these terms loops over queries, heads and keys, and vectorises the queries and the keys."""
    return safe_softmax(scores, -1).transpose(1, 2).flatten(0, 1) * values.mT.flatten(0, 1)[:, None]


@pytest.mark.parametrize("keys", [33, 45], ids=["scalar tail", "vector tail"])
def test_a_reduction_stores_no_more_than_the_tail_of_its_vectorised_loop(cpp, keys):
    cpp.check(lambda *args: weighted_values(*args).sum(-1), torch.randn(3, 21, 3, keys), torch.randn(3, keys, 3))


def test_an_argmax_counts_the_steps_within_a_tile(cpp):
    cpp.check(lambda *args: weighted_values(*args).argmax(-1), torch.randn(3, 21, 3, 45), torch.randn(3, 45, 3))


def test_a_pad_hides_a_value_that_its_own_kernel_computes(any_target):
    """The pad crops one of the two copies of ``x``, and that copy must get none of the pool's gradient."""

    def fn(x):
        return max_pool(F.pad(torch.cat([x.amax(2, keepdim=True), x], 2), (-1, 3)).sum(-1, keepdim=True), (4,))

    any_target.check(fn, torch.randn(1, 3, 1), grad=True)


@pytest.mark.parametrize("fold", [torch.sum, torch.mean, torch.var])
@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
def test_a_reduction_over_a_symbolic_length_that_is_zero(target, fold):
    def fn(x, weight):
        return fold(F.conv1d(x, weight, stride=160, groups=8)[..., 1:], 2)

    target.check(fn, torch.randn(3, 8, 6), torch.randn(8, 1, 1), dynamic=True)


def test_a_foreach_op_of_several_sizes_after_tile_kernels(triton):
    def fn(x):
        return torch._foreach_add([safe_softmax(x, -1), avg_pool(x, (3,))], 1.0)

    triton.check(fn, torch.randn(3, 40))


def foreach_between_reductions(x, other):
    rows = (x * 1.5).chunk(2, 3)[0]
    torch._assert_async((rows - rows.double().amax(-3, keepdim=True) <= 0).all())
    doubled, other = torch._foreach_mul([rows, other], 2)
    return F.layer_norm(doubled * rows, [1], eps=0.1), other.flip(-3)


def test_a_foreach_op_whose_members_have_fused(triton):
    triton.check(foreach_between_reductions, torch.randn(5, 2, 8, 7, 1), torch.randn(1, 1, 1, 1, 1))


def test_a_scatter_into_zeros_keeps_its_cast(target):
    def fn(x, weight):
        return F.conv1d(torch.slice_scatter(weight.new_zeros(2, 4, 12), x, 2, 2, 10), weight, groups=4)

    target.check(fn, torch.randn(2, 4, 8).half(), torch.randn(4, 1, 3))


def test_a_filter_over_nothing_but_padding(target):
    target.check(
        lambda x, *rest: F.conv1d(F.pad(x, (3, 2)), *rest, groups=4), *conv_operands((2, 4, 0), (4, 1, 3)), grad=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("consumer", [torch.clone, lambda y: y.sum(1)], ids=["alone", "reduced"])
def test_the_maximum_of_a_row_cancels_under_a_huge_scale(any_target, consumer):
    def fn(x, scale):
        column = safe_softmax(x[:, 1, None].cos() * scale, 0)
        return consumer(column), consumer(safe_softmax(x.tanh() * scale, 0))

    any_target.check(fn, torch.randn(43, 3), torch.tensor([3.0e12]))


@pytest.mark.slow
@pytest.mark.parametrize("consumer", [torch.abs, lambda y: y.argmax(1)], ids=["alone", "reduced"])
def test_a_softmax_less_itself_is_zero(any_target, consumer):
    def fn(x):
        probabilities = safe_softmax(x, -1)
        return consumer(probabilities - probabilities.detach())

    assert not any_target.run(fn, torch.randn(66, 60)).outputs[0].any()


@pytest.mark.slow
def test_a_gpu_merges_no_product_into_the_subtraction_of_the_maximum(triton, assert_builds):
    """The interpreter merges nothing. In the PTX, each square must have its own multiply-add with a tiny addend."""
    ptx = assert_builds(triton.check(lambda x: safe_softmax(x * x, -1), torch.randn(8, 32) * 1e9).code)[0].ptx
    assert {addend for _, addend in re.findall(r"fma\.rn\.f32\s+%\w+, (%\w+), \1, (\S+);", ptx)} == {"0f00800000"}


def test_an_assert_on_scores_that_are_masked_with_infinity(any_target):
    def fn(x, mask):
        scores = x.masked_fill(mask, -INF)
        torch._assert_async((scores < 1e4).all())
        return scores

    any_target.check(fn, torch.randn(4, 20).bfloat16(), torch.rand(4, 20) < 0.5)


def test_a_reshape_reads_the_strides_that_its_buffer_has(target):
    """Inductor pads strides of over 1024 elements on a GPU, and here it is told to do so on a CPU too."""
    options = {"disable_padding_cpu": False}
    target.check(lambda x: avg_pool(x, (7, 7)).flatten(1).sum(1), torch.randn(4, 23, 8, 8), options=options)


def test_a_branch_gets_its_operand_with_the_strides_that_it_was_traced_with(triton):
    """Our filter writes the gradient of its input with channels last, and the backward of the branch receives it."""

    def fn(flag, x, weight):
        y = torch.cond(flag, torch.sin, torch.cos, (x,))
        return F.conv1d(channels_last(y), weight, stride=160, padding=2, groups=2)

    triton.check(fn, torch.tensor(True), torch.randn(2, 24, 80).double(), torch.randn(16, 12, 5).double(), grad=True)


def test_a_branch_gets_no_operand_with_padded_strides(target):
    def fn(flag, x):
        return torch.cond(flag, torch.sin, torch.cos, (avg_pool(x, (7, 7)),))

    target.check(fn, torch.tensor(True), torch.randn(4, 23, 8, 8), options={"disable_padding_cpu": False})


def test_a_reduction_fuses_with_a_consumer_whose_symbolic_size_is_spelled_otherwise(triton):
    def fn(x, gain):
        return F.pad(x, (0, 0, 1, 0)).sum(-1) * gain[:, :, None]

    triton.check(fn, torch.randn(4, 8, 12, 20), torch.randn(8, 4).mT, dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("grad", [False, True])
def test_a_roll_computes_with_a_symbolic_size_that_the_convolution_then_fixes(target, grad):
    def fn(x, weight, bias):
        return F.conv1d(x.roll(2, 1), weight, bias, groups=2)

    target.check(fn, torch.randn(4, 16, 5), torch.randn(32, 8, 3), torch.randn(32), dynamic=True, grad=grad)


def test_a_flat_arg_reduction_of_a_permuted_tensor_needs_no_op_of_ours(target):
    def fn(x):
        return (x.mT * 3).argmin(), x.permute(2, 0, 1).sin().argmax(keepdim=True), x.movedim(0, -1).argmax()

    target.check(fn, torch.randn(3, 5, 9))
