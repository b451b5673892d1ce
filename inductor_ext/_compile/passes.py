"""The decompositions and the graph passes that hand the ops of each enabled family to our lowerings."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.scheduler import BaseSchedulerNode
from torch.fx.traceback import get_current_meta
from torch.utils._pytree import tree_leaves

from inductor_ext._compile.cache_key import pass_key
from inductor_ext._compile.fusion import let_window_kernels_fill_cats
from inductor_ext._core import decisions
from inductor_ext._core.blame import blaming, users_place
from inductor_ext._core.compat import versions
from inductor_ext._core.decisions import FAMILY_IS_DISABLED, Choice
from inductor_ext._core.nodes import graph_modules
from inductor_ext._core.settings import Settings
from inductor_ext.codegen.asserts.batches import batch_lone_checks
from inductor_ext.codegen.asserts.schedule import order_asserts
from inductor_ext.codegen.sycl.scheduling import claim_nodes
from inductor_ext.lowerings import FAMILIES
from inductor_ext.lowerings.asserts import offenders
from inductor_ext.lowerings.common.family import LEAVE_TO_STOCK, Family, Stage, TraceAgain
from inductor_ext.lowerings.common.graph_edits import erase_unused
from inductor_ext.lowerings.corrections import arg_reductions, extreme_gradients
from inductor_ext.lowerings.first_nan.checks import FirstNaN
from inductor_ext.lowerings.first_nan.origins import Origins

NodePass = Callable[[list[BaseSchedulerNode]], list[BaseSchedulerNode]]

_BEFORE_FUSION, _AFTER_FUSION = "_pre_fusion_custom_pass", "_post_fusion_custom_pass"
_CORRECTIONS = {Stage.EARLY_JOINT: extreme_gradients.store_compared_elements, Stage.POST_GRAD: arg_reductions.flatten}


class DecompositionTable(dict[Any, Callable[..., Any]]):
    """Stock's table of decompositions, in which the ATen ops of the enabled families become ours."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(select_decomp_table())
        self._settings = settings
        for name, family in FAMILIES.items():
            for op in family.decompositions:
                self[op] = functools.partial(_decompose, op, family, name in settings.disabled, self.get(op))

    def __reduce__(self) -> tuple[Any, ...]:
        # The FX graph cache pickles the table into its key, and would turn itself off on meeting the functions in it.
        return type(self), (self._settings,)


def _decompose(op: Any, family: Family, is_disabled: bool, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if family.claims(*args):
        if is_disabled:
            decisions.record(op, next(filter(torch.is_tensor, args)), Choice.STOCK, FAMILY_IS_DISABLED)
        else:
            with blaming(op, get_current_meta().get("stack_trace")):
                result = family.decompositions[op](*args, **kwargs)
            if result is not LEAVE_TO_STOCK:
                return result.trace() if isinstance(result, TraceAgain) else result
    return stock(*args, **kwargs) if stock else NotImplemented


@dataclass(frozen=True)
class Sources:
    """What generated messages take from the user's source files. No key of stock's covers lines or variables' names."""

    places: tuple[str, ...] = ()
    origins: Origins = field(default_factory=Origins)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(ascii(self).encode()).hexdigest()


class Retarget(versions.GraphPass):
    """Runs the user's passes for a stage, then turns the nodes that a family recognises into its ops."""

    def __init__(self, stage: Stage, settings: Settings, sources: Sources) -> None:
        self._stage = stage
        self._settings = settings
        self._sources = sources
        self._user_passes = versions.custom_passes(getattr(config, stage.value))

    def __call__(self, graph: fx.Graph, **context: Any) -> None:
        for user_pass in self._user_passes:
            versions.run_pass(user_pass, graph, **context)
        if self._stage is Stage.EARLY_JOINT and self._settings.check != "off":
            FirstNaN(self._sources.origins, counts_infinities=self._settings.check == "finite")(graph)
        for name, family in FAMILIES.items():
            for recognise in family.recognisers.get(self._stage, ()):
                for node in list(graph.nodes):
                    call = recognise(node)
                    if call and name in self._settings.disabled:
                        decisions.record(
                            call.op, tree_leaves(call.args)[0].meta["val"], Choice.STOCK, FAMILY_IS_DISABLED, node
                        )
                    elif call and call.rewrite:
                        with blaming(call.op, node.stack_trace):
                            call.rewrite()
                    elif call:
                        _retarget(node, call.op, call.args)
            if self._stage in family.passes and name not in self._settings.disabled:
                with blaming(family.ops[0], None):
                    family.passes[self._stage](graph)
        if self._stage in _CORRECTIONS and corrects_stock(self._settings):
            _CORRECTIONS[self._stage](graph)
        if self._stage in offenders.PASSES:
            offenders.PASSES[self._stage](graph)

    def uuid(self) -> Any:
        key = pass_key(self._settings, self._user_passes)
        return key and (*key, self._sources.digest)


class SchedulerPass(versions.SchedulerPass):
    """Runs ``first``, then the user's passes in the setting ``name``, and then ``last``."""

    def __init__(self, name: str, settings: Settings, first: Sequence[NodePass], last: Sequence[NodePass] = ()) -> None:
        self._settings = settings
        self._user_passes = versions.custom_passes(getattr(config, name))
        self._passes = *first, *self._user_passes, *last

    def __call__(self, nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
        for each in self._passes:
            nodes = each(nodes)
        return nodes

    def uuid(self) -> Any:
        return pass_key(self._settings, self._user_passes)


def corrects_stock(settings: Settings) -> bool:
    """Whether we also mend stock's own faults. With every family disabled we do not, so that the code is stock's."""
    return set(settings.disabled) != set(FAMILIES) or settings.target != "auto"


def prepare(graph: fx.GraphModule, settings: Settings) -> Sources:
    """Lets the families change Dynamo's graph, and returns what our messages may say about that graph."""
    enabled = [family for name, family in FAMILIES.items() if name not in settings.disabled]
    for family in enabled:
        if family.prepare:
            family.prepare(graph)
    calls = [node for module in graph_modules(graph) for node in module.graph.nodes if node.op.startswith("call")]
    shown = [node for node in calls if any(family.shows_line(node) for family in enabled)]
    places = tuple(users_place(node.stack_trace) for node in shown)
    return Sources(places, Origins() if settings.check == "off" else Origins.stamp(graph))


@contextlib.contextmanager
def intercepting(settings: Settings) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, family in FAMILIES.items():
            if family.intercept:
                stack.enter_context(family.intercept(name in settings.disabled))
        yield


def graph_passes(settings: Settings, sources: Sources) -> dict[str, Any]:
    """Returns the Inductor settings that install our passes. Ours also run the passes that are configured now."""
    passes: dict[str, Any] = {stage.value: Retarget(stage, settings, sources) for stage in Stage}
    to_sycl = [claim_nodes] if settings.target == "sycl" else []
    passes[_BEFORE_FUSION] = SchedulerPass(
        _BEFORE_FUSION, settings, [order_asserts, let_window_kernels_fill_cats], to_sycl
    )
    if settings.check != "off":
        passes[_AFTER_FUSION] = SchedulerPass(_AFTER_FUSION, settings, [batch_lone_checks])
    return passes


def _retarget(node: fx.Node, op: Callable[..., Any], args: tuple[Any, ...]) -> None:
    orphans = node.all_input_nodes
    node.target, node.args, node.kwargs = op, args, {}
    erase_unused(orphans)
