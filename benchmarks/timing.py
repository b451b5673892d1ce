"""Time per call, over enough different inputs that no cache holds them."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

REPLAYS = 9
_TURNS = 3  # of several rounds each, since the first of a turn finds the caches cold
_WORKING_SET = 400 << 20  # several times the L2 of any current GPU


def bytes_of(*trees: Any) -> int:
    return sum(leaf.numel() * leaf.element_size() for leaf in tree_leaves(trees))


def input_sets(make: Callable[[], tuple[Tensor, ...]], moved: int, device: torch.device) -> list[tuple[Tensor, ...]]:
    count = min(max(_WORKING_SET // moved, 4), 64) if device.type == "cuda" else 4
    return [make() for _ in range(count)]


def microseconds(fn: Callable[..., Any], inputs: Sequence[tuple[Tensor, ...]], device: torch.device) -> float:
    """The median of ``REPLAYS`` rounds over ``inputs``. On CUDA a round is one graph, so launches cost nothing."""
    return microseconds_of_each([fn], inputs, device)[0]


def microseconds_of_each(
    fns: Sequence[Callable[..., Any]], inputs: Sequence[tuple[Tensor, ...]], device: torch.device
) -> list[float]:
    """By the wall clock the functions take turns, so that a busy spell of the machine slows them alike."""

    def warm_round(fn: Callable[..., Any]) -> Callable[[], Any]:
        fn(*inputs[0])
        return lambda: [fn(*args) for args in inputs]

    runs = map(warm_round, fns)
    rounds = map(_graph_rounds, runs) if device.type == "cuda" else _wall_clock_rounds(list(runs), device)
    return [statistics.median(each) / len(inputs) for each in rounds]


def copy_microseconds(moved: int, device: torch.device) -> float:
    """The floor: a plain elementwise kernel that reads and writes ``moved`` bytes in all."""
    return microseconds(torch.neg, input_sets(lambda: (torch.randn(moved // 8, device=device),), moved, device), device)


def _graph_rounds(run: Callable[[], Any]) -> list[float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = run()  # all stay alive, or each call would write to the same cached lines
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    graph.replay()
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    del outputs
    return [1000 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def _wall_clock_rounds(runs: Sequence[Callable[[], Any]], device: torch.device) -> list[list[float]]:
    rounds: list[list[float]] = [[] for _ in runs]
    for _, (run, times), _ in itertools.product(range(_TURNS), zip(runs, rounds), range(REPLAYS // _TURNS)):
        start = time.perf_counter()
        run()
        torch.get_device_module(device).synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return rounds
