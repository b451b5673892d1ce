"""The steps that real programs put around our ops. They have the same form as those in ``families.py``."""

from tests.fuzz.builder import Unfit
from tests.fuzz.program import FLOATS


def _along(dim, v, subscript):
    return f"[{', '.join([':'] * (dim % v.rank) + [subscript])}]"


def permute(b, v):
    order = b.random.sample(range(v.rank), v.rank)
    return b.pick(f"{v}.permute({order})", f"{v}.mT", f"{v}.transpose(1, -1)", f"{v}.mT.contiguous().mT")


def slice_(b, v):
    dim = b.dim(v)
    half = f": ({v}.shape[{dim}] + 1) // 2"
    empty = [":0"] * b.chance(0.15)
    return f"{v}{_along(dim, v, b.pick('1:', ':-1', '::2', '1::3', ':1', '-1', '-3:', half, *empty))}"


def reshape(b, v):
    return b.pick(
        f"{v}.flatten({b.dim(v)})",
        f"{v}.flatten(0, 1)",
        f"{v}.unsqueeze({b.dim(v)})",
        f"{v}.unflatten({b.dim(v)}, ({b.pick(2, 3)}, -1))",
        f"{v}.mT.reshape({v}.shape)",
        f"{v}.detach().unfold({b.dim(v)}, 3, 2)",  # AOTAutograd gets the gradient of an overlapping output wrong.
    )


def expand(b, v):
    dim = b.dim(v)
    repeats = [b.pick(1, 1, 2) for _ in range(v.rank)]
    return b.pick(
        f"{v}{_along(dim, v, ':1')}.expand_as({v})",
        f"{v}[{', '.join('0' * v.rank)}].expand_as({v})",
        f"{v}[..., None].expand(*{v}.shape, {b.pick(2, 5)})",
        f"{v}.repeat({repeats})",
        f"{v}.repeat_interleave(2, {dim})",
        f"F.interpolate({v}, scale_factor=2)",
    )


def reorder(b, v):
    return b.pick(f"{v}.roll({b.pick(1, 2, -3)}, {b.dim(v)})", f"{v}.flip({b.dim(v)})", f"{v}.roll(5)")


def pad(b, v):
    mode = b.pick("constant", "reflect", "replicate", "circular")
    axes = b.pick(1, 2) if mode == "constant" else max(v.rank - b.pick(1, 2, 2), 1)
    pads = tuple(b.pick(0, 1, 1, 2, 3, -1 if mode == "constant" else 1) for _ in range(2 * axes))
    return f"F.pad({v}, {pads}, {mode!r}{b.pick('', ', 0.5') if mode == 'constant' else ''})"


def cat(b, v):
    dim, length = b.dim(v) % v.rank, b.pick(0, 1, 1, 4)
    if b.chance(0.5):
        other = b.like(v, lambda shape: [*shape[:dim], length, *shape[dim + 1 :]], b.pick(v.kind, *FLOATS))
    else:
        other = b.pick(f"{v}.sin()", f"{v}.amax({dim}, keepdim=True)", f"torch.zeros_like({v})", b.pick(*b.values, v))
    pieces = b.random.sample([str(v), str(other)], 2)
    return f"torch.{b.pick('cat', 'cat', 'cat', 'stack')}([{', '.join(pieces)}], {dim})"


def cast(b, v):
    return f"{v}.to({b.pick(*FLOATS)}, copy=True)"


def gather(b, v):
    dim, count = b.dim(v), b.pick(1, 3, 8)
    if b.chance(0.4):
        return f"{v}.gather({dim}, {b.indices(v, dim, list)})"
    if b.chance(0.25):
        return f"{v}.gather({dim}, {v}.argmax({dim}, keepdim=True))"
    index = b.indices(v, dim, lambda shape: [count])
    return b.pick(f"{v}.index_select({dim}, {index})", f"{v}{_along(dim, v, f'-1 - {index}')}")


def normalise(b, v):
    dim = b.dim(v)
    return b.pick(
        f"F.layer_norm({v}, {v}.shape[-1:], eps=0.1)",
        f"F.group_norm({v}, 1, eps=0.1)",
        f"F.batch_norm({v}, None, None, training=True, eps=0.1)",
        f"{v} * ({v}.square().mean({dim}, keepdim=True) + 0.1).rsqrt()",
        f"{v} - {v}.mean({dim}, keepdim=True)",
        f"{v}.softmax({dim})",
    )


def constant(b, v):
    positions = f"(torch.arange({v}.shape[-1], device={v}.device) % 5).to({v.kind})"
    return b.pick(
        f"torch.full_like({v}, 0.75)",
        f"{positions}.expand_as({v})",
        f"{v} + {positions}",
        f"{v} * torch.tensor(1.5)",
        f"{v} * torch.tensor([0.5], dtype={v.kind}, device={v}.device)",
        f"{v} / {v}.shape[-1]",
        f"{v}.tril()",
    )


def unary(b, v):
    return b.pick(
        *(f"{v}.{name}()" for name in ("relu", "tanh", "sigmoid", "sin", "abs", "neg")),
        *(f"F.{name}({v})" for name in ("gelu", "silu")),
        f"{v} * 0.5 + 1",
    )


def binary(b, v):
    """The other operand is an earlier value, which so gets several users, or a parameter that may be broadcast."""
    if b.chance(0.4):
        other = b.pick(v, *(each for each in b.values if each.examples[0].is_floating_point()))
        if any(a.shape != c.shape and a.numel() * c.numel() > 1e8 for a, c in zip(v.examples, other.examples)):
            raise Unfit
    else:
        other = b.like(v, lambda shape: []) if b.chance(0.2) else b.broadcastable(v, b.pick(*[v.kind] * 3, *FLOATS))
    if b.chance(0.2):
        return f"torch.where({b.broadcastable(v, 'mask')}, {v}, {other})"
    return f"{v} {b.pick('*', '*', '+', '-')} {other}"


def write_in_place(b, v):
    dim = b.dim(v)
    part = _along(dim, v, b.pick("1:", ":1", "::2", "1:-1"))
    target = b.let(b.pick(f"{v}.clone()", f"{v} * 2", f"{v}.new_zeros({v}.shape, dtype={b.pick(*FLOATS)})"))
    if b.chance(0.2):
        index = b.indices(v, dim, lambda shape: [shape[dim]])
        # Adding v itself would show only a fault of stock's, which drops the clone and reads v while it writes to it.
        b.run(f"{target}.index_add_({dim}, {index}, {b.like(target, list)})")
    else:
        b.run(b.pick(f"{target}{part} = {v}{part}", f"{target}{part} += 1", f"{target}.mul_({v})", f"{target}.relu_()"))
    return target


def reduce(b, v):
    dim = b.dim(v)
    return b.pick(
        *(f"{v}.{name}({dim}, keepdim={b.chance(0.5)})" for name in ("sum", "mean", "amax")),
        f"{v}.flatten(1).sum(1)",
        f"{v}.sum()",
        f"{v}.var({dim}, correction=0)",
        f"{v}.cumsum({dim})",
    )


def find_extreme(b, v):
    name = b.pick("argmax", "argmin")
    b.let(b.pick(f"{v}.{name}()", f"({v}.mT * 3).{name}()", f"{v}.{name}({b.dim(v)})"))
    return v


def product(b, v):
    if not v.rank:
        raise Unfit
    columns = b.pick(1, 5, 16)
    return f"{v} @ {b.like(v, lambda shape: [shape[-1], columns], scale=0.25)}"


def window(b, v):
    """Common window ops, of which a convolution may change the layout of all that is near it."""
    if b.chance(0.5):
        channels = v.fixed_size(-3)
        weight = b.like(v, lambda shape: [3, channels, 3, 3], scale=0.1)
        return f"F.conv2d({v}, {weight}, padding=1)"
    return b.pick(
        f"F.max_pool2d({v}, 3, 2, 1)", f"F.avg_pool2d({v}, 2)", f"F.interpolate({v}, scale_factor=2, mode='bilinear')"
    )


def several_results(b, v):
    dim = b.dim(v)
    call = b.pick(
        f"torch._foreach_mul([{v}, {b.broadcastable(v)}], 2)",
        f"{v}.chunk(2, {dim})",
        f"torch.var_mean({v}, {dim}, correction=0)",
        f"{v}.max({dim})",
        f"cond({b.like(v, lambda shape: [], 'mask')}, lambda x: (x * 2, x.sin()), lambda x: (-x, x + 1), [{v}])",
        f"{v}.sort(dim={dim}, stable=True)",
    )
    b.run(f"first, second = {call}")
    b.let("second")
    return "first"


def scatter(b, v):
    if v.kind in ("f16", "bf16"):
        raise Unfit  # Eager and stock both round such sums at each step, which the reference does not model.
    dim = b.dim(v)
    return f"torch.zeros_like({v}).scatter_add({dim}, {b.indices(v, dim, list)}, {v})"


STEPS = [
    *(permute, slice_, reshape, expand, reorder, pad, pad, cat, cast, gather, normalise, constant),
    *(unary, binary, binary, write_in_place, reduce, find_extreme, product, window, several_results, scatter),
]
