"""Fused attention against eager: its spellings, its shapes, its score functions and its meaning at the edges."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

from tests.support.attention import (
    assert_as_exact_as_eager,
    bf16,
    checked,
    f16,
    f32,
    fused,
    fused_over_draws,
    is_later,
    math_sdpa,
    operands,
)
from tests.support.harness import INF, NAN, deterministic_mode, evaluate, evaluate_in_float64
from tests.support.sm90 import tile_kernels


def mostly_slow(names, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def plain(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def biased(q, k, v, bias):
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


def causal(q, k, v):
    scores = (q @ k.mT / 8).tanh() * 2
    return scores.masked_fill(is_later(scores), torch.finfo(q.dtype).min).softmax(-1) @ v


def with_baddbmm(q, k, v):
    q, k, v = (each.flatten(0, 1) for each in (q, k, v))
    return torch.bmm(torch.baddbmm(k[:, None, :, 0], q, k.mT, beta=0.5, alpha=0.25).softmax(-1), v)


def with_einsum(q, k, v):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return torch.einsum("bhqk,bkhd->bqhd", torch.einsum("bqhd,bkhd->bhqk", q / 4, k).softmax(3), v)


def with_heads_last(q, k, v):
    return torch.einsum("bqkh,bhkd->bqhd", torch.einsum("bhqd,bhkd->bqkh", q, k).softmax(2), v)


def by_hand(q, k, v):
    scores = q @ k.mT
    exponentials = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return exponentials / exponentials.sum(-1, keepdim=True) @ v


SPELLINGS = {
    "matmul": plain,
    "baddbmm": with_baddbmm,
    "einsum": with_einsum,
    "heads last": with_heads_last,
    "transposed": lambda q, k, v: (v.mT @ (k @ q.mT).softmax(-2)).mT,
    "math backend": math_sdpa,
    "sequence first": lambda *args: math_sdpa(
        *(each.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3) for each in args)
    ),
    "2 dimensions": lambda *args: plain(*(each[0, 0] for each in args)),
    "3 dimensions": lambda *args: plain(*(each[0] for each in args)),
    "5 dimensions": lambda q, k, v: plain(q.unflatten(2, (3, 7)), k[:, :, None], v[:, :, None]),
    "one key head": lambda q, k, v: plain(q, k[:, :1], v[:, :1]),
    "shared queries": lambda q, k, v: plain(q[:1], k, v),
    "merged heads": lambda *args: plain(*args).transpose(1, 2).flatten(2).relu(),
    "checkpoint": lambda *args: checkpoint(plain, *args, use_reentrant=False),
}


@pytest.mark.parametrize("name", mostly_slow(SPELLINGS, "matmul", "einsum", "math backend"))
def test_any_spelling(triton, name):
    fused(triton, SPELLINGS[name], *operands())


@pytest.mark.slow
@pytest.mark.parametrize("trained", range(3), ids=["queries", "keys", "values"])
def test_one_operand_alone_is_trained(triton, trained):
    def fn(*args):
        return plain(*(each if number == trained else each.detach() for number, each in enumerate(args)))

    args = [each.requires_grad_(number == trained) for number, each in enumerate(triton.place(*operands()))]
    results = [torch.autograd.grad(each(*args).square().sum(), args[trained]) for each in (triton.compile(fn), fn)]
    torch.testing.assert_close(*results)


def test_a_bias_of_each_query_has_a_gradient_of_zero(triton):
    run = triton.check(biased, *operands(), torch.randn(2, 3, 21, 1), grad=True)
    assert run.outputs[-1].count_nonzero() == 0


def test_a_softmax_that_is_written_by_hand_is_fused_in_inference(triton):
    fused(triton, by_hand, *operands(), grad=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "value_width", "dtype"),
    [(2, 3, f32), (24, 8, bf16), (80, 80, f32), (192, 128, f16), (256, 256, bf16)],
    ids=str,
)
def test_any_head_size(triton, assert_builds, width, value_width, dtype):
    q, k, v = operands((2,), 70, 90, width, value_width, dtype)
    assert_builds(fused(triton, biased, q / width**0.25, k, v, torch.randn(70, 90).to(dtype)).code)


@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
def test_the_math_backend_keeps_its_float32_accuracy(triton, dtype):
    fused(triton, lambda *args: math_sdpa(*args, is_causal=True), *operands(queries=70, keys=70, dtype=dtype))


@pytest.mark.parametrize("queries", [1, 70])
def test_grouped_heads_are_not_copied(triton, queries):
    def fn(q, k, v):
        return causal(q, *(each.repeat_interleave(3, 1) for each in (k, v)))

    _, k, v = operands((2, 2), keys=90, dtype=bf16)
    run = fused(triton, fn, torch.randn(2, 6, queries, 16).to(bf16), k, v)
    assert run.kernels[0] == 1
    assert "clone" not in run.code


@pytest.mark.slow
def test_programs_share_the_many_keys_of_one_query(triton, assert_builds):
    run = fused(triton, causal, *operands((1, 2), 1, 1100, dtype=bf16))
    assert "attention merge" in run.tile_kernels
    assert_builds(run.code)


def alibi(scores, slopes):
    query, key = (torch.arange(length, device=scores.device) for length in scores.shape[-2:])
    return scores - (query[:, None] - key).abs() * slopes[:, None, None].abs()


def sharpened(scores, log_scale):
    """Scales by 3.5 to 5.8, so that one key dominates most rows. In a wider range, one draw would outweigh the rest."""
    return scores * (1.5 + log_scale.tanh() / 4).exp()


def gathered(scores, table):
    query, key = (torch.arange(length, device=scores.device) for length in scores.shape[-2:])
    return scores + table[(query[:, None] - key).clamp(-5, 5) + 5].permute(2, 0, 1)


def decomposed(scores, by_row, by_column):
    return (scores.unflatten(-1, (3, 9)) + by_row[..., None] + by_column[..., None, :]).flatten(-2)


# Each entry holds a function of the scores, and the shapes of its other arguments.
SCORE_FUNCTIONS = {
    "dense bias": (torch.add, [(2, 3, 21, 27)]),
    "shared bias": (torch.add, [(3, 21, 27)]),
    "bias of each key": (torch.add, [(2, 1, 1, 27)]),
    "transposed bias": (lambda scores, bias: scores - bias.mT, [(27, 21)]),
    "decomposed bias": (decomposed, [(2, 3, 21, 3), (2, 3, 21, 9)]),
    "gathered bias": (gathered, [(11, 3)]),
    "soft cap": (lambda scores: (scores / 3).tanh() * 3, []),
    "gate": (lambda scores, gate: F.silu(scores) * gate.sigmoid(), [(21, 27)]),
}


@pytest.mark.parametrize("name", mostly_slow(SCORE_FUNCTIONS, "shared bias", "soft cap"))
def test_any_score_function_and_its_gradients(triton, name):
    change, shapes = SCORE_FUNCTIONS[name]
    others = [torch.randn(shape) for shape in shapes]
    fused(triton, lambda q, k, v, *others: change(q @ k.mT / 4, *others).softmax(-1) @ v, *operands(), *others)


def test_costly_indices_of_a_gather_are_stored_once_in_16_bits(triton):
    def fn(q, k, v, by_query, by_key):
        """As in DeBERTa, each query and each key has a score for every bucket of distances."""
        distances = torch.arange(21, device=q.device)[:, None] - torch.arange(27, device=q.device)
        buckets = ((distances.abs() + 1.5).log().ceil() * distances.sign()).long() + 4
        bias = by_query.gather(-1, buckets.expand(2, 3, -1, -1)) + by_key.gather(-1, buckets.T.expand(2, 3, -1, -1)).mT
        return (q @ k.mT / 4 + bias).softmax(-1) @ v

    run = fused(triton, fn, *operands(), torch.randn(2, 3, 21, 9), torch.randn(2, 3, 27, 9))
    forward, *_ = (each for each in tile_kernels(run.graphs[0]) if "tl.dot" in each)
    assert "'*i16'" in forward and "math.log(" not in forward and "device_assert" not in forward


def test_stored_indices_count_from_the_end_if_they_are_negative(triton):
    def fn(q, k, v, table, indices):
        rows = torch.arange(21, device=q.device)[:, None]
        return (q @ k.mT / 4 + table[:, :, rows, indices]).softmax(-1) @ v

    fused(triton, fn, *operands(), torch.randn(2, 3, 21, 9), torch.randint(-9, 9, (21, 27)), grad=False)


def test_a_relative_shift_of_a_bias_takes_no_copy(triton):
    def fn(q, k, v, by_distance):
        shifted = F.pad(by_distance, (1, 0)).view(2, 3, 42, 21)[:, :, 1:].view(2, 3, 21, 41)[..., :21]
        return (q @ k.mT / 4 + shifted).softmax(-1) @ v

    assert fused(triton, fn, *operands(keys=21), torch.randn(2, 3, 21, 41), grad=False).kernels == [1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "shape", "dtype"),
    [
        pytest.param(sharpened, (), f32, id="temperature"),
        pytest.param(sharpened, (), bf16, id="bfloat16 temperature"),
        pytest.param(lambda scores, scale: scores / (1 + scale.abs()), (3, 1, 1), f32, id="scale of each head"),
        pytest.param(alibi, (3,), f32, id="alibi"),
    ],
)
def test_the_gradient_of_a_few_numbers_is_as_exact_as_eagers(triton, change, shape, dtype):
    """The error of a few numbers is luck, so the errors of many draws are compared."""

    def fn(q, k, v, numbers):
        return change(q @ k.mT / 4, numbers).softmax(-1) @ v

    fused(triton, fn, *operands(dtype=dtype), torch.full(shape, 0.3, dtype=dtype), grad=False)
    fused_over_draws(triton, fn, [(*operands(dtype=dtype), torch.randn(shape).to(dtype)) for _ in range(40)])


def test_the_gradient_of_a_scale_does_not_magnify_the_rounding_of_the_output(triton):
    def fn(q, k, v, scale):
        return (q @ k.mT * scale).softmax(-1) @ v

    args = *operands(dtype=bf16), torch.ones(2, 3, 1, 1, dtype=bf16)
    exact = evaluate_in_float64(fn, args, grad=True)
    torch.testing.assert_close(triton.run(fn, *args, grad=True).outputs[-1].cpu(), exact[-1].to(bf16))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_scale_of_each_query_beside_a_sink_and_a_gate(triton, dynamic):
    """A scale's gradient needs a kernel that sums each row, and that sum must include the gate and the factors."""

    def fn(q, k, v, scale, sinks, gate):
        weights = torch.cat([q @ k.mT * scale / 4, sinks], -1).softmax(-1)[..., :-1]
        return (weights * gate * 1.5) @ v / 2

    others = torch.rand(2, 3, 21, 1), torch.randn(2, 3, 21, 1), torch.rand(21, 27)
    fused(triton, fn, *operands(), *others, dynamic=dynamic)


@pytest.mark.slow
def test_layers_that_share_a_bias_store_no_gradient_of_their_scores(triton):
    def fn(q, k, v, bias, mask):
        shared = bias + mask.detach()
        for _ in range(3):
            q = biased(q, k, v, shared)
        return q + mask.sum()

    run = fused(triton, fn, *operands(), torch.randn(3, 21, 27), torch.randn(2, 1, 1, 27))
    assert "(2, 3, 21, 27)" not in run.code


@pytest.mark.slow
@pytest.mark.parametrize("change", [torch.mul, lambda weights, gate: (weights + gate / 50).clamp(min=0).square()])
def test_a_function_of_the_probabilities(triton, change):
    gate = torch.rand(21, 27)
    fused(
        triton,
        lambda q, k, v, gate: change((q @ k.mT).softmax(-1), gate) @ v,
        *operands(),
        gate,
        grad=change is torch.mul,
    )


@pytest.mark.parametrize(("is_first", "dynamic"), [(False, False), (True, True)])
def test_sinks(triton, is_first, dynamic):
    def fn(q, k, v, sinks):
        parts = [q @ k.mT / 4, sinks[:, None, None].expand(*q.shape[:-1], 1)]
        both = torch.cat(parts[::-1] if is_first else parts, -1)
        weights = (both - both.max(-1, keepdim=True).values).softmax(-1)
        return (weights[..., 1:] if is_first else weights[..., :-1]) @ v

    fused(triton, fn, *operands(), torch.randn(3) + 2, dynamic=dynamic)


def with_dead_rows(queries, keys):
    visible = ~is_later(torch.empty(queries, keys))
    visible[[1, -2]] = False
    return visible


@pytest.mark.parametrize("keys", [27, 300])
def test_dead_rows_are_zero_under_the_safe_softmax(triton, keys):
    run = fused(triton, math_sdpa, *operands((1, 2), 21, keys), with_dead_rows(21, keys))
    assert run.outputs[0][..., 1, :].count_nonzero() == 0


@pytest.mark.parametrize("fill", [-INF, -1e4, -1e9, torch.finfo(f32).min])
@pytest.mark.parametrize("keys", [27, pytest.param(300, marks=pytest.mark.slow)])
def test_a_hidden_row_is_nan_or_the_mean_of_all_values(any_target, fill, keys):
    """With 300 keys the kernels skip hidden blocks, which they must not do for such a row."""

    def fn(q, k, v, visible):
        return (q @ k.mT).masked_fill(~visible, fill).softmax(-1) @ v

    q, k, v = operands((1, 2), 150, keys)
    visible = with_dead_rows(150, 150)[:, :keys] if keys < 150 else F.pad(with_dead_rows(150, 150), (0, keys - 150))
    run, _ = checked(any_target, fn, q, k, v, visible, grad=fill != -INF)
    expected = v.mean(-2) + (NAN if fill == -INF else 0)
    torch.testing.assert_close(run.outputs[0][..., 1, :].cpu(), expected, equal_nan=True)


MASKS = {
    "window": lambda query, key: (query - key).abs() > 70,
    "padding on the left": lambda query, key: (key < 140) & (query >= 0),
    "documents": lambda query, key: query // 100 != key // 100,
    "stripes": lambda query, key: (key % 200 > 30) & (query != key),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("is_added", [False, True])
def test_masks_that_hide_whole_blocks(triton, name, is_added):
    def fn(q, k, v, mask):
        return (q @ k.mT + mask.detach() if is_added else (q @ k.mT).masked_fill(mask, -INF)).softmax(-1) @ v

    hidden = MASKS[name](torch.arange(330)[:, None], torch.arange(330))
    mask = (hidden * torch.finfo(f32).min).to(torch.float32) if is_added else hidden
    q, k, v = operands((1, 2), 330, 330)
    on_device = triton.place(mask)[0]
    run = fused(triton, lambda q, k, v: fn(q, k, v, on_device if q.dtype == f32 else mask), q, k, v)
    assert "attention mask spans" in run.tile_kernels


@pytest.mark.slow
def test_hidden_blocks_are_not_read(triton):
    q, k, v = operands((1, 2), 300, 300, 64, dtype=bf16)
    spoilt = v.index_fill(2, torch.arange(256, 300), NAN)
    clean, got = (triton.run(causal, q, k, each).outputs[0] for each in (v, spoilt))
    assert torch.equal(got[..., :256, :], clean[..., :256, :])
    assert got[..., 256:, :].isnan().all()


def test_huge_and_special_scores(triton):
    q, k, v = operands()
    bias = torch.zeros(21, 27)
    bias[0, 3], bias[1, 26], bias[2, :26], bias[3, 5] = NAN, INF, -INF, 3e38
    q[:, :, 4] *= 1e12
    run = fused(triton, biased, q, k, v, bias, grad=False)
    assert run.outputs[0].isnan().all(-1).sum() == 2 * 6


def test_float32_follows_the_tf32_setting(triton):
    args = operands()
    runs = {"ieee": triton.run(plain, *args)}
    torch.set_float32_matmul_precision("high")
    try:
        runs["tf32"] = triton.run(plain, *args)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert [run.code.count("tl.dot(") for run in runs.values()] == [12, 6]
    torch.testing.assert_close(runs["tf32"].outputs[0], runs["ieee"].outputs[0], rtol=0, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("fn", [causal, math_sdpa])
def test_symbolic_sizes_compile_once(triton, fn):
    counters.clear()
    compiled = triton.compile(fn, dynamic=True)
    for batch, queries, keys in [(2, 21, 27), (4, 5, 64), (2, 70, 300), (5, 64, 65)]:
        args = operands((batch, 3), queries, keys, dtype=bf16)
        assert_as_exact_as_eager(triton, evaluate(compiled, triton.place(*args), grad=True), fn, args, grad=True)
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.slow
def test_the_backward_is_deterministic(triton):
    args = [*operands((9, 3), 70, 70, dtype=bf16), torch.randn(3, 70, 70).to(bf16)]
    with deterministic_mode():
        runs = [fused(triton, biased, *args) for _ in range(2)]
    assert "atomic" not in runs[0].code.replace("'atomic_add_found': False", "")
    assert all(map(torch.equal, runs[0].outputs, runs[1].outputs))


LOOKUPS = {
    "embedding": lambda table, index: F.embedding(index % 11, table).permute(2, 0, 1),
    "rows": lambda table, index: table[index].permute(2, 0, 1),
    "columns": lambda table, index: table.T[:, index],
}


@pytest.mark.parametrize("name", mostly_slow(LOOKUPS, "embedding"))
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_gradient_of_a_table_needs_no_atomics(triton, name, dynamic):
    def fn(q, k, v, table, index):
        return biased(q, k, v, LOOKUPS[name](table, index))

    args = *operands(queries=70, keys=90), torch.randn(11, 3), torch.randint(-11, 11, (70, 90))
    assert "tl.atomic" not in fused(triton, fn, *args, dynamic=dynamic).code
    compiled = triton.compile(fn, dynamic=dynamic)
    assert all(map(torch.equal, *(evaluate(compiled, triton.place(*args), grad=True) for _ in range(2))))


def dropped(q, k, v, chance=0.25):
    return F.dropout((q @ k.mT / 4).softmax(-1), chance) @ v


@pytest.mark.parametrize("fn", [dropped, lambda *args: math_sdpa(*args, dropout_p=0.25)], ids=["written", "math"])
def test_dropout_uses_one_mask_in_both_passes(triton, fn):
    """With the identity for values, the output shows the mask."""
    q, k, _ = operands((2, 3), 64, 32)
    v = torch.eye(32).expand(2, 3, 32, 32).contiguous()
    run = triton.run(fn, q, k, v, grad=True)
    kept = run.outputs[0].cpu() != 0

    def with_that_mask(q, k, v):
        return (q @ k.mT / 4).softmax(-1) * kept.to(q.device) / 0.75 @ v

    assert_as_exact_as_eager(triton, run.outputs, with_that_mask, (q, k, v), grad=True)
    assert "extern_kernels." not in run.code
    assert "torch.bool)" not in run.code
    assert 0.73 < kept.float().mean() < 0.77


@pytest.mark.slow
def test_dropout_draws_independent_masks(triton):
    q, k, v = triton.place(torch.zeros(4, 256, 16), torch.zeros(4, 256, 16), torch.eye(256).expand(4, -1, -1))
    compiled = triton.compile(lambda *args: dropped(*args, chance=0.5))
    first, second = ((compiled(q, k, v) != 0).float() * 2 - 1 for _ in range(2))
    others = [
        second,
        *(first.roll(1, dim) for dim in range(3)),
        first.roll(1, 1) * first.roll(1, 2) * first.roll((1, 1), (1, 2)),
    ]
    assert all((first * other).mean().abs() < 0.01 for other in others)
    # Two independent rows of 256 signs have a correlation whose standard deviation is 1 / 16.
    for rows in (first, first.mT):
        correlations = (rows @ rows.mT / 256)[:, ~torch.eye(256, dtype=torch.bool)]
        assert 0.06 < correlations.std() < 0.065
        assert correlations.abs().max() < 0.4


def natively_dropped(q, k, v):
    """This is what ``F.dropout`` calls on a GPU."""
    return torch.native_dropout((q @ k.mT / 4).softmax(-1), 0.25, True)[0] @ v


@pytest.mark.parametrize("fn", [dropped, natively_dropped])
def test_dropout_is_eagers_under_fallback_random(triton, fn):
    args, results = operands(), []
    compiled = triton.compile(fn, options={"fallback_random": True})
    for each in (compiled, compiled, fn):  # Compiling may draw random numbers of its own.
        torch.manual_seed(1)
        results.append(evaluate(each, triton.place(*args), grad=True))
    torch.testing.assert_close(*results[1:])


def test_a_symbolic_size_that_no_input_of_the_forward_has(triton):
    """The result's gradient has the summed number of queries, but the forward cannot read it from there."""

    def fn(first, second, k, v):
        return (torch.cat([first, second], 1) @ k.mT).softmax(-1) @ v

    args = [torch.randint(-4, 4, (2, length, 16)) / 8 for length in (5, 4, 11, 11)]
    assert "attention" in triton.check(fn, *args, grad=True, dynamic=True).tile_kernels
