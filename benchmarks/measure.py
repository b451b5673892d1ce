"""Checks and times one workload."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from inductor_ext._measure.accuracy import Difference, in_float64, relative_error
from inductor_ext._measure.caches import without_graph_caches
from inductor_ext._measure.timing import microseconds_per_call
from inductor_ext.benchmarks.attention import with_backward
from inductor_ext.benchmarks.windows import Resize
from inductor_ext.benchmarks.workloads import Workload

CONTENDERS = ("eager", "stock", "ours")
FUSED_RIVALS = ("sdpa", "flex")  # On a CUDA GPU, attention is also timed as these two calls.
_WORKING_SET = 400 << 20  # This many bytes are several times the L2 cache of any current GPU.


@dataclass(frozen=True)
class Result:
    name: str
    group: str
    shape: tuple[int, ...]
    bytes: int
    microseconds: dict[str, float]  # It holds the time of the copy, of each contender and of any fused rival.
    wrong: list[str]  # These contenders gave wrong results.
    scratch_bytes: int | None  # One call of ours allocates this much beyond its outputs. It is known only on CUDA.
    # On CUDA, one call of each contender allocates this much at its peak, with its outputs.
    peak_bytes: dict[str, int] = field(default_factory=dict)

    def over_copy(self, contender: str) -> float:
        return self.microseconds[contender] / self.microseconds["copy"]

    def shown(self, name: str, if_wrong: str) -> str:
        """Returns a time as a table shows it."""
        return f"{self.microseconds[name]:.1f}{if_wrong * (name in self.wrong)}" if name in self.microseconds else ""

    @property
    def over_best_rival(self) -> float:
        return self.microseconds["ours"] / min(self.microseconds["eager"], self.microseconds["stock"])


@without_graph_caches()
def measure(workload: Workload, device: torch.device, dynamic: bool, target: str) -> Result:
    """Checks and times each contender on ``workload``.

    The graph caches are off, because a cached symbolic graph may have the plan for another workload's sizes.
    """
    torch.manual_seed(0)
    torch.compiler.reset()
    fn, make = workload.build(device)
    args = make()
    if dynamic or workload.dynamic:  # We avoid ``dynamic=True``, because stock cannot compile a symbolic output size.
        for arg in args:
            torch._dynamo.maybe_mark_dynamic(arg, list(range(arg.dim())))
    contenders: dict[str, Callable[..., Any]] = {
        "eager": fn,
        "stock": torch.compile(fn, fullgraph=True),
        "ours": torch.compile(fn, backend="inductor_ext", fullgraph=True, options={"ext.target": target}),
    }
    if workload.attention and device.type == "cuda":
        flex = torch.compile(workload.attention.flex(workload.shape, device), fullgraph=True, dynamic=False)
        contenders |= zip(FUSED_RIVALS, (workload.attention.sdpa, flex))
    if workload.has_backward:
        contenders = {name: with_backward(each) for name, each in contenders.items()}
    moved = bytes_of(args, contenders["eager"](*args))
    wrong = _wrong_contenders(workload, contenders, args)
    memory = {name: _memory(contenders[name], args) for name in CONTENDERS if device.type == "cuda"}
    peaks, scratch = {name: peak for name, (peak, _) in memory.items()}, memory["ours"][1] if memory else None
    inputs = _input_sets(make, moved, device)
    copy_before = _copy_microseconds(moved, device)
    times = dict(zip(contenders, microseconds_per_call(list(contenders.values()), inputs, device)))
    # The copy is timed twice and its lower time counts, since a slow reading would flatter every ratio.
    times = {"copy": min(copy_before, _copy_microseconds(moved, device)), **times}
    return Result(workload.name, workload.group, workload.shape, moved, times, wrong, scratch, peaks)


def bytes_of(*trees: Any) -> int:
    return sum(leaf.numel() * leaf.element_size() for leaf in tree_leaves(trees))


def _input_sets(make: Callable[[], tuple[Tensor, ...]], moved: int, device: torch.device) -> list[tuple[Tensor, ...]]:
    """Makes enough different inputs that a GPU's cache cannot hold them."""
    count = min(max(_WORKING_SET // moved, 4), 64) if device.type == "cuda" else 4
    return [make() for _ in range(count)]


def _copy_microseconds(moved: int, device: torch.device) -> float:
    """Times the floor, which is a plain elementwise kernel that reads and writes ``moved`` bytes in all."""
    inputs = _input_sets(lambda: (torch.randn(moved // 8, device=device),), moved, device)
    return microseconds_per_call([torch.neg], inputs, device)[0]


def _memory(fn: Callable[..., Any], args: tuple[Tensor, ...]) -> tuple[int, int]:
    """Returns how many bytes one call allocates at its peak, and how many of those are not its outputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    outputs = fn(*args)
    stats = torch.cuda.memory_stats()
    del outputs
    peak = stats["requested_bytes.all.peak"]
    return peak - before, peak - stats["requested_bytes.all.current"]


def _wrong_contenders(
    workload: Workload, contenders: dict[str, Callable[..., Any]], args: tuple[Tensor, ...]
) -> list[str]:
    """Checks each contender against eager in float64, since some of eager's own half-precision sums are wrong."""
    # CUDA's eager is wrong for the gradient of a padded average pool with channels last.
    wide = [each.detach().contiguous() if workload.window else each for each in in_float64(args)]
    reference = contenders["eager"]
    if isinstance(workload.window, Resize):
        reference = with_backward(workload.window.reference) if workload.has_backward else workload.window.reference
    exact = tree_leaves(reference(*wide))
    # SDPA is the floor, and computes another result.
    names = [name for name in contenders if name != "sdpa"]
    if workload.attention:
        return _far_beyond_eager(contenders, names, args, exact)
    wrong = [name for name in names if not all(map(_agrees, tree_leaves(contenders[name](*args)), exact))]
    has_weights = isinstance(workload.window, Resize) and not workload.window.mode.startswith("nearest")
    rounds_often = has_weights or workload.depthwise or workload.rowwise
    return _far_beyond_eager(contenders, wrong, args, exact) if rounds_often else wrong


def _far_beyond_eager(
    contenders: dict[str, Callable[..., Any]], names: list[str], args: tuple[Tensor, ...], exact: list[Tensor]
) -> list[str]:
    """Returns those of ``names`` that are much farther from float64 than eager is.

    More than one rounding is to be expected of attention, of the long sums of a filter, of a resize, whose source
    positions are rounded too, and of a gradient that is computed from a rounded softmax.
    """

    def errors(name: str) -> list[float]:
        results = tree_leaves(contenders[name](*args))
        return [relative_error(Difference(*pair)) for pair in zip(results, exact, strict=True)]

    allowed = [2 * each for each in errors("eager")]
    return [name for name in names if any(map(operator.gt, errors(name), allowed))]


def _agrees(got: Tensor, exact: Tensor) -> bool:
    return got.shape == exact.shape and Difference(got, exact).is_rounding
