"""A small use of each op of ours, to find out by compiling it what it becomes on a device."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from inductor_ext import _decisions
from inductor_ext._reports import accuracy, generated
from inductor_ext._reports.subject import Subject, cause_of, without_graph_caches
from inductor_ext.lowerings import asserts, conv, pool, softmax

aten = torch.ops.aten


class Probe(NamedTuple):
    op: OpOverload
    fn: Callable[..., Any]
    shapes: Sequence[Sequence[int]]


def _max_pool_backward(x: Tensor, grad: Tensor) -> Tensor:
    rows, columns = torch.arange(3, device=x.device) * 7 + 1, torch.arange(4, device=x.device) * 7
    return aten.adaptive_max_pool2d_backward(grad, x, (rows[:, None] * 27 + columns).expand(grad.shape).contiguous())


def _conv_backward(grad: Tensor, x: Tensor, weight: Tensor) -> Any:
    return aten.convolution_backward(grad, x, weight, [4], [1], [1], [1], False, [0], 4, [True] * 3)


def _checked_exp(x: Tensor) -> Tensor:
    torch._assert_async(x.isfinite().all(), "x is not finite")
    return x.exp()


_IMAGE, _POOLED, _SIGNAL, _FILTERS = (1, 2, 20, 27), (1, 2, 3, 4), (2, 4, 40), (4, 1, 3)

PROBES = {
    "adaptive average pool": Probe(pool.avg_pool, lambda x: F.adaptive_avg_pool2d(x, (3, 4)), [_IMAGE]),
    "average pool backward": Probe(pool.avg_pool_backward, aten._adaptive_avg_pool2d_backward, [_POOLED, _IMAGE]),
    "adaptive max pool": Probe(pool.max_pool, lambda x: F.adaptive_max_pool2d(x, (3, 4), True), [_IMAGE]),
    "max pool backward": Probe(pool.max_pool_backward, _max_pool_backward, [_IMAGE, _POOLED]),
    "safe softmax": Probe(softmax.safe_softmax, lambda x: aten._safe_softmax(x, -1), [_SIGNAL]),
    "depthwise conv1d": Probe(conv.conv1d, lambda x, w: F.conv1d(x, w, padding=1, groups=4), [_SIGNAL, _FILTERS]),
    "conv1d backward": Probe(conv.weight_gradient, _conv_backward, [_SIGNAL, _SIGNAL, _FILTERS]),
    "assert": Probe(asserts.device_assert, _checked_exp, [_SIGNAL]),
}


@dataclasses.dataclass(frozen=True)
class Cell:
    op: str
    device: str
    target: str
    choice: str | None = None
    reason: str | None = None
    generators: Sequence[str] = ()  # that wrote its kernels
    fault: str | None = None


def try_out(name: str, device: str, options: Mapping[str, Any]) -> Cell:
    probe, cell = PROBES[name], Cell(name, device, options.get("ext.target", "auto"))
    generator = torch.Generator().manual_seed(0)
    # Short binary fractions, whose products are exact even in TF32.
    args = [torch.randint(-16, 16, list(shape), generator=generator).to(device) / 8 for shape in probe.shapes]
    try:
        with (
            Subject(probe.fn, args, backward=False) as subject,
            subject.compiled("inductor_ext", None, None, {"ext.disable": "", **options}) as compiled,
            without_graph_caches(),
            _decisions.collecting() as decisions,
            generated.watching() as graphs,
        ):
            got, want = (accuracy.Outcome.of(subject.call(fn), subject.state) for fn in (compiled, subject.eager))
    except Exception as error:  # it is what the table is for
        return dataclasses.replace(cell, fault=cause_of(error))
    decision = next((each for each in decisions if each.op is probe.op), None)
    if not decision:
        return dataclasses.replace(cell, fault="the op did not reach its lowering")
    kernels = [loop.kernel for graph in graphs for loop in graph.loops if decision.node in loop.nodes]
    generators = sorted({kernel.partition("_")[0] for kernel in kernels})
    fault = accuracy.judge(got, want, 0, tolerance=1e-5).mismatch or (
        None if kernels else "it is in no generated kernel"
    )
    return dataclasses.replace(cell, choice=decision.choice, reason=decision.reason, generators=generators, fault=fault)
