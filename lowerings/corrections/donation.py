"""Keeps a backward pass from overwriting a saved tensor that something else can still read.

AOTAutograd donates a saved tensor to the backward pass if no input or result of the forward pass shares its memory. The
backward may then compute in place in that tensor. With stock, two faults let it overwrite a result that the user holds:
the test of shared memory is out of date, and the cache key of a backward graph leaves the donations out. This module
can go when stock has mended both.
"""

import collections
import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext
from torch._inductor.utils import get_donated_idxs

from inductor_ext.lowerings.asserts.rounding import round_as_stored
from inductor_ext.lowerings.corrections.extreme_gradients import store_rounded

# These ops are not declared as views, but their lowerings may return the memory of their operand.
_UNDECLARED_VIEWS = (torch.ops.aten._unsafe_view.default, round_as_stored, store_rounded)


@contextlib.contextmanager
def mended(graph: fx.Graph, is_backward: bool) -> Iterator[None]:
    """Surrounds the compile of the forward or the backward graph of a training step."""
    config: Any = torch.compiler.config
    if is_backward:
        with config.patch(cache_key_tag=f"{config.cache_key_tag} with donated inputs {get_donated_idxs()}"):
            yield
    else:
        _withdraw_shared(graph)
        yield


def _withdraw_shared(forward: fx.Graph) -> None:
    """Takes back the donation of each saved tensor whose memory is also that of an input or of another result.

    AOTAutograd compares the memory of traced example values. Inductor has by then removed copies and merged equal
    nodes, and a view of a removed node still has the example value that it had before. We follow the graph instead.
    """
    if not (donated := get_donated_idxs()):
        return
    metadata: Any = TracingContext.get().fw_metadata
    results: Any = forward.output_node().args[0]
    holders = collections.Counter(map(_owner, [*forward.find_nodes(op="placeholder"), *results]))
    saved = results[metadata.tensors_saved_for_backwards_slice]
    # The indices count the backward's inputs, among which the saved sizes come before the saved tensors.
    donated[:] = [index for index in donated if holders[_owner(saved[index - metadata.num_symints_saved_for_bw])] == 1]


def _owner(result: Any) -> Any:
    """Returns the node that allocates the memory of ``result``, which is ``result`` itself unless that is a view."""
    while isinstance(result, fx.Node):
        call: Any = result.args[0] if result.target is operator.getitem else result
        if not getattr(call.target, "is_view", False) and call.target not in _UNDECLARED_VIEWS:
            break
        result = call.args[0]
    return result
