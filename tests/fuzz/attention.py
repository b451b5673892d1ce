"""The steps that draw attention as people write it, and near misses of it."""

import math

from tests.fuzz.builder import Unfit


def math_backend(b, v):
    queries, keys, values = _operands(b, v)
    visible = _over_scores(b, queries, keys, "mask")
    mask = b.pick(visible, visible, _over_scores(b, queries, keys), "is_causal=True", "None")
    return f"math_attention({queries}, {keys}, {values}, {mask})"


def written_out(b, v):
    queries, keys, values = _operands(b, v)
    scores = b.let(_product(b, queries, keys))
    for _ in range(b.pick(0, 1, 1, 2, 3)):
        scores = b.let(b.pick(*_CHANGES)(b, scores))
    weights = b.let(_softmax(b, scores))
    if b.chance(0.15):
        weights = b.let(f"{weights} * {b.broadcastable(weights, b.pick(None, 'mask'))}")
    if b.chance(0.15):
        weights = b.let(b.pick(*_NEAR_MISSES).format(weights=weights, scores=scores))
    return b.pick(
        f"{weights} @ {values}",
        f"{weights} @ {values}",
        f"torch.einsum('...qk,...kd->...qd', {weights}, {values})",
        f"({values}.mT @ {weights}.mT).mT",
        f"({weights} @ {values}).transpose(0, -2).flatten(-2)",
    )


def _operands(b, v):
    """Takes the queries from ``v``, and makes keys and values that may be shared, and of another length or width."""
    if v.rank < 2:
        raise Unfit
    if len({each.shape[-1] for each in v.examples}) > 1 or v.examples[0].shape[-1] > 256 or b.chance(0.3):
        v = b.let(f"{v}.movedim(1, -1)")
    width = v.fixed_size(-1)
    length = b.pick(None, None, 1, 5, 64, 77, 260, 320, 600)
    shared = b.pick(None, None, *range(v.rank - 2))

    def shape_of(features):
        return lambda shape: [
            *(1 if dim == shared else size for dim, size in enumerate(shape[:-2])),
            length or shape[-2],
            features,
        ]

    if max(math.prod(each.shape[:-1]) * (length or each.shape[-2]) for each in v.examples) > 2 * b.most_elements:
        raise Unfit
    keys = b.like(v, shape_of(width), scale=round(max(width, 1) ** -0.5, 2))
    return v, keys, b.pick(keys, *[b.like(v, shape_of(b.pick(width, width, 3, 16, 40)))] * 4)


def _over_scores(b, queries, keys, kind=None):
    shapes = [[own.shape[-2], other.shape[-2]] for own, other in zip(queries.examples, keys.examples)]
    return b.input(shapes, kind or queries.kind)


def _product(b, queries, keys):
    return b.pick(
        f"{queries} @ {keys}.mT",
        f"({queries} * 0.7) @ {keys}.mT",
        f"({keys} @ {queries}.mT).mT",
        f"torch.einsum('...qd,...kd->...qk', {queries}, {keys})",
    )


def _distance(scores):
    query, key = (f"torch.arange({scores}.shape[{dim}], device={scores}.device)" for dim in (-2, -1))
    return f"({query}[:, None] - {key})"


def _hidden(b, scores):
    """Most of these masks hide whole blocks, and some hide whole rows."""
    distance = _distance(scores)
    return b.pick(f"({distance} < 0)", f"({distance}.abs() > 40)", f"({distance} < 3)", b.broadcastable(scores, "mask"))


def _filled(b, scores):
    return f"{scores}.masked_fill({_hidden(b, scores)}, {b.pick('-inf', -1e4, -2.0)})"


def _gathered(b, scores):
    return f"{scores} + {b.like(scores, lambda shape: [9])}[{_distance(scores)}.clamp(-4, 4) + 4]"


def _gathered_for_each_query(b, scores):
    """The logarithm makes the indices too costly to compute in a kernel. None is near a whole number."""
    buckets = f"(({_distance(scores)}.abs() + 1.5).log().ceil() * {_distance(scores)}.sign()).long().clamp(-4, 4) + 4"
    return f"{scores} + {b.like(scores, lambda shape: [*shape[:-1], 9])}.gather(-1, ({buckets}).expand({scores}.shape))"


_CHANGES = [
    _filled,
    _filled,
    _gathered,
    _gathered_for_each_query,
    lambda b, scores: f"{scores} + {b.broadcastable(scores)}",
    lambda b, scores: f"{scores} + {b.broadcastable(scores)}",
    lambda b, scores: f"{scores} * {b.broadcastable(scores)}",
    lambda b, scores: f"{scores} + torch.where({_hidden(b, scores)}, -inf, 0.0).to({scores}.dtype)",
    lambda b, scores: f"{scores} - ({_distance(scores)}.abs() * 0.0625).to({scores}.dtype)",
    lambda b, scores: b.pick(f"{scores} / 3", f"{scores} * -0.5", f"({scores} / 2).tanh() * 2", f"{scores}.relu()"),
]

_NEAR_MISSES = [
    "{scores}.softmax(-2)",
    "{scores}.softmax(0)",
    "{scores}.sigmoid() / 8",
    "{weights}.mT",
    "{weights}.flip(-1)",
    "{weights}.roll(1, 0)",
    "{weights}.cumsum(-1) / 8",
    "{weights} / ({weights}.sum(-2, keepdim=True) + 1)",
    "{weights} - {weights}.mean(-1, keepdim=True)",
    "{weights}.square()",
    "{weights}.reshape({weights}.mT.shape).mT",
]


def _softmax(b, scores):
    if b.chance(0.15):
        sink = b.like(scores, lambda shape: [*shape[:-2], 1, 1])
        return f"torch.cat([{scores}, {sink}.expand(*{scores}.shape[:-1], 1)], -1).softmax(-1)[..., :-1]"
    return b.pick(
        f"{scores}.softmax(-1)",
        f"safe_softmax({scores}, -1)",
        f"{scores}.softmax(-1, dtype=f32).to({scores}.dtype)",
        f"({scores} - {scores}.amax(-1, keepdim=True).detach()).softmax(-1)",
    )
