"""The steps that use each family's ops. A step takes the builder and a value, and gives a value or an expression."""

import functools
import math

from inductor_ext.lowerings import FAMILIES
from tests.fuzz import attention, losses, windows
from tests.fuzz.builder import Unfit
from tests.fuzz.program import FLOATS
from tests.fuzz.windows import pool_rank


def _bins(b, v, rank):
    def count(extent):
        return b.pick(1, 1, 2, 3, 4, 6, 7, max(extent // 2, 1), max(extent - 1, 1), extent + 2)

    return tuple(map(count, v.examples[0].shape[-rank:]))


def average_pool(b, v):
    rank = pool_rank(b, v)
    halved = f"[(size + 1) // 2 for size in {v}.shape[-{rank}:]]"
    return f"F.adaptive_avg_pool{rank}d({v}, {halved if rank > 1 and b.chance(0.15) else _bins(b, v, rank)})"


def max_pool(b, v):
    rank = pool_rank(b, v)
    call = f"F.adaptive_max_pool{rank}d({v}, {_bins(b, v, rank)}"
    if b.chance(0.5):
        return f"{call})"
    b.run(f"top, where = {call}, return_indices=True)")
    indices = b.let(b.pick("where", "where % 5"))
    if b.chance(0.5):
        source = b.pick(v, b.like(v, list))
        b.let(f"{source}.flatten(-{rank}).gather(-1, {indices}.flatten(-{rank}))")
    return "top"


def pools_of_one_input(b, v):
    rank = pool_rank(b, v)
    for bins in b.random.sample([1, 2, 2, 3, 4, 6], b.pick(2, 3)):
        result = b.let(f"F.adaptive_{b.pick('avg', 'avg', 'max')}_pool{rank}d({v}, {bins})")
    return result


def global_pool(b, v):
    if v.rank < 3:
        raise Unfit
    dims = b.pick(range(max(v.rank - 3, 1) + (v.rank == 4), v.rank), range(v.rank - 2, v.rank), range(1, v.rank - 1))
    dims = [dim - v.rank * b.chance(0.5) for dim in b.random.sample(dims, len(dims))]
    fold, keeps = b.pick("mean", "mean", "amax"), b.chance(0.5)
    return b.pick(
        *[f"{v}.{fold}({dims}, keepdim={keeps})"] * 3,
        f"{v}.flatten(2).{fold}(-1, keepdim={keeps})",
        f"{v}.{fold}(-1).{fold}(-1)",
        f"{v} * {v}.{fold}({dims}, keepdim=True).sigmoid()",
    )


def softmax(b, v):
    dim = b.pick(-1, b.dim(v)) if v.rank else 0
    scores = b.pick(v, v, f"{v} * 0.125", f"({v} * {b.like(v, list)})")
    if b.chance(0.4):
        scores = f"({scores}).masked_fill({b.broadcastable(v, 'mask')}, -inf)"
    op = b.pick("safe_softmax", "safe_softmax", "torch.softmax", "torch.softmax", "torch.log_softmax")
    return f"{op}({scores}, {dim}{b.pick('', '', '', f', {b.pick(*FLOATS)}')})"


def sharp_softmax(b, v):
    """With so large a factor, the maximum of a row must cancel exactly."""
    factor = b.like(v, lambda shape: [], "f32", 1e12)
    scores = f"{v}.detach().to(f32){b.pick('', '.cos()', '.tanh()')} * {factor}.detach()"
    return f"{b.pick('safe_softmax', 'safe_softmax', 'torch.softmax')}({scores}, {b.dim(v)})"


def conv1d(b, v):
    if v.rank != 3 and not (v.rank == 2 and b.chance(0.3)):
        v = b.let(f"{v}.flatten(2)" if v.rank > 3 else f"{v}[:, None]")
    channels = v.fixed_size(-2)
    groups = b.pick(channels, channels, 1, math.gcd(channels, 2))
    if not channels:
        raise Unfit
    outputs = groups * (b.pick(1, 1, 1, 2, 3) if groups > 2 else b.pick(1, 3, 8, 16, 24))
    taps = b.pick(1, 2, 3, 3, 4, 4, 5, 7, 10, 15, 31, 33, 65, 130)
    stride, dilation = b.pick(*[1] * 6, 2, 2, 3, 5, 16, 160), b.pick(*[1] * 8, 2, 3, 16, 300)
    reach = (taps - 1) * dilation
    padding = b.pick(0, 1, reach // 2, reach // 2, reach)
    size = [outputs, channels // groups, taps]
    if max(each.numel() + 2 * padding * math.prod(each.shape[:-1]) for each in v.examples) > 8 * b.most_elements:
        raise Unfit
    weight = b.like(v, lambda shape: size, scale=round(math.prod(size[1:]) ** -0.5, 2) or 0.01)
    bias = b.like(v, lambda shape: [outputs]) if b.chance(0.5) else None
    x = b.pick(v, v, v, f"F.pad({v}, ({reach}, 0))", f"F.pad({v}, (2, 3))")
    weight = b.pick(*[weight] * 4, f"{weight} * {b.like(v, lambda shape: [outputs, 1, 1])}", f"{weight}.flip(2)")
    kept = b.pick("", "", "", f"[..., : {v}.shape[-1]]", "[..., 1:]")
    return f"F.conv1d({x}, {weight}, {bias}, {stride}, {padding}, {dilation}, {groups}){kept}"


def true_assert(b, v):
    """Each condition holds by the meaning of its ops, and not by the luck of one rounding."""
    dim = b.dim(v) if v.rank else 0
    top = f"{v}{b.pick('', '.float()', '.double()')}.amax({dim}, keepdim=True)"
    condition = b.pick(
        f"{v}.isfinite().all()",
        f"{v}.float().isfinite().all()",
        f"~{v}.isnan().any()",
        f"({v}.abs() >= 0).all() & ({v} < 1e4).all()",
        f"({v} <= {top}).all()",
        f"({v} - {top} <= 0).all()",
        f"({v}.double() == {v}).all()",
        f"({v}.clamp(max=0.3) <= 0.3).all()",
        f"{v}.float().square().sum() >= 0",
        f"{v}.amax() >= {v}.amin()",
    )
    b.run(b.pick(f"assert {condition}, 'a true assert failed'", f"torch._assert_async({condition})"))
    return v


def lookup(b, v):
    """Its indices are valid, so no check may fail or change a result."""
    dim = b.dim(v) % v.rank
    before = ":, " * dim
    chosen = b.indices(v, dim, lambda shape: [shape[dim]])
    spread = f"{chosen}.view({[-1 if each == dim else 1 for each in range(v.rank)]}).expand_as({v})"
    choice = b.pick(
        chosen, chosen, f"{chosen}.int()", f"{chosen}.flip(0) // 2", f"torch.arange(len({chosen})).to({chosen})"
    )
    return b.pick(
        f"{v}.index_select({dim}, {choice})",
        f"{v}[{before}{choice}]",
        f"{v}[{before}-1 - {chosen}]",
        f"{v}.gather({dim}, {b.pick(spread, b.indices(v, dim, list))})",
        f"{v}.to(f32).index_add({dim}, {choice}, {v}.to(f32).cos())",
        f"{v}.index_fill({dim}, {chosen}[:2], 0.5)",
        f"{v}.scatter({dim}, {spread}, 2)",
        f"{v}.take({chosen})",
        f"F.embedding({chosen}, {v}.movedim({dim}, 0).flatten(1))",
        f"{v}.movedim({dim}, -1)[..., None, :] * F.one_hot({chosen}[:3], {v}.shape[{dim}])",
        f"F.cross_entropy({v}.to(f32).transpose({dim}, 1), {spread}.transpose({dim}, 1)[:, 0], reduction='none')",
        f"F.binary_cross_entropy({v}.to(f32).sin() / 4 + 0.5, {v}.to(f32).sigmoid().detach(), reduction='none')",
    )


def steps_from_probes(family):
    """Gives a family that has no steps of its own two for each probe: one on the operand, and one on new inputs."""

    def step(name, shapes, takes_operand, b, v):
        def argument(shape):
            is_like_operand = takes_operand and shape == shapes[0]
            return b.like(v, list if is_like_operand else lambda _: shape)

        arguments = [v if takes_operand else argument(shapes[0]), *map(argument, shapes[1:])]
        return f"probe({name!r}, {', '.join(map(str, arguments))})"

    return [
        functools.partial(step, name, probe.shapes, takes_operand)
        for name, probe in family.probes.items()
        for takes_operand in (True, False)
    ]


_OWN_STEPS = {
    "index": [lookup],
    "pool": [average_pool, average_pool, max_pool, max_pool, pools_of_one_input, global_pool]
    + [windows.average_pool, windows.max_pool] * 3,
    "resize": [windows.resize],
    "softmax": [softmax, softmax, softmax, softmax, sharp_softmax, attention.math_backend],
    "attention": [*[attention.written_out] * 4, attention.math_backend],
    "loss": [*[losses.with_labels] * 4, losses.with_probabilities, losses.spelled_out, losses.spelled_out],
    "conv1d": [conv1d],
    "depthwise": [windows.depthwise],
    "assert": [true_assert],
}
STEPS = {name: _OWN_STEPS.get(name) or steps_from_probes(family) for name, family in FAMILIES.items()}
