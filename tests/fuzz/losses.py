"""The steps that use cross entropy, as ``F.cross_entropy`` and as people spell it out."""

from tests.fuzz.builder import Unfit

_REDUCTIONS = ("mean", "mean", "sum", "none")


def _logits(b, v):
    """Returns logits with their classes in dimension 1, after some of the ops that fuse with a loss."""
    if v.rank < 2:
        raise Unfit
    logits = b.pick(v, v, f"{v}.transpose({b.dim(v)}, 1)", f"{v}.flatten(0, -2)", f"{v}[..., :-1, :].flatten(0, -2)")
    if v.rank > 2 and b.chance(0.3):
        mode = b.pick("nearest", {3: "linear", 4: "bilinear"}.get(v.rank, "trilinear"))
        logits = f"F.interpolate({v}, scale_factor={b.pick(2, 2, 1.5, 4)}, mode={mode!r})"
    logits = b.pick(logits, logits, f"({logits} / 0.7)", f"(({logits} / 3).tanh() * 3)")
    value = b.let(f"{logits}{b.pick('', '.to(f32)')}")
    b.values.pop()  # No other op may read them, or they would have to be stored.
    return value


def _labels(b, logits):
    return b.indices(logits, 1, lambda shape: [shape[0], *shape[2:]])


def _weights(b, logits):
    return f"{b.like(logits, lambda shape: [shape[1]])}.detach().abs() + 0.5" if b.chance(0.4) else None


def with_labels(b, v):
    logits = _logits(b, v)
    labels, ignored = _labels(b, logits), b.pick(-100, 0, 1)
    if b.chance(0.3):
        labels = f"{labels}.masked_fill({labels} % 3 == 2, {ignored})"
    options = f"{_weights(b, logits)}, ignore_index={ignored}, reduction={b.pick(*_REDUCTIONS)!r}"
    if b.chance(0.25):
        return f"F.nll_loss({logits}.log_softmax(1), {labels}, {options})"
    return f"F.cross_entropy({logits}, {labels}, {options}, label_smoothing={b.pick(0.0, 0.0, 0.1)})"


def with_probabilities(b, v):
    logits = _logits(b, v)
    target = f"{b.like(logits, list)}{b.pick('.detach()', '.detach()', '')}.sigmoid()"
    options = f"{_weights(b, logits)}, reduction={b.pick(*_REDUCTIONS)!r}, label_smoothing={b.pick(0.0, 0.2)}"
    return f"F.cross_entropy({logits}, {target}, {options})"


def spelled_out(b, v):
    logits = _logits(b, v)
    labels, other = _labels(b, logits), b.broadcastable(logits)
    b.run(f"log_p = {logits}.log_softmax(1)")
    picked = f"log_p.gather(1, {labels}[:, None])"
    return b.pick(
        picked,
        f"(1 - {picked}.exp()) ** 2 * {picked}",
        f"0.9 * {picked} + 0.1 * log_p.mean(1, keepdim=True)",
        f"F.nll_loss(log_p.movedim(1, -1).flatten(0, -2), {labels}.flatten())",
        f"F.nll_loss(log_p[1:], {labels}[:-1], reduction='sum')",
        f"(-{other} * log_p).{b.pick('sum(1)', 'mean()', 'sum((0, 1))', 'sum(0)')}",
        f"(log_p * log_p.exp()).sum(1) + {picked}[:, 0]",
    )
