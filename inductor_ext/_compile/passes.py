"""The graph passes that hand the ops of each enabled family to our lowerings."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import fx
from torch._inductor import config
from torch._inductor.scheduler import BaseSchedulerNode
from torch.utils._pytree import tree_leaves

from inductor_ext._compile.cache_key import pass_key
from inductor_ext._compile.fusion import let_window_kernels_fill_cats
from inductor_ext._compile.sources import Sources
from inductor_ext._core import decisions
from inductor_ext._core.blame import blaming
from inductor_ext._core.compat import versions
from inductor_ext._core.decisions import FAMILY_IS_DISABLED, Choice
from inductor_ext._core.settings import Settings
from inductor_ext.codegen.asserts.batches import batch_lone_checks
from inductor_ext.codegen.asserts.schedule import order_asserts
from inductor_ext.codegen.sycl.scheduling import SyclScheduling
from inductor_ext.codegen.vulkan.scheduling import VulkanScheduling
from inductor_ext.lowerings import FAMILIES
from inductor_ext.lowerings.asserts import placement
from inductor_ext.lowerings.common.family import Stage
from inductor_ext.lowerings.common.graph_edits import erase_unused
from inductor_ext.lowerings.corrections import arg_reductions, extreme_gradients
from inductor_ext.lowerings.first_nan.checks import FirstNaN
from inductor_ext.lowerings.products.ops import take_library_calls

NodePass = Callable[[list[BaseSchedulerNode]], list[BaseSchedulerNode]]

_BEFORE_FUSION, _AFTER_FUSION = "_pre_fusion_custom_pass", "_post_fusion_custom_pass"
_SCHEDULINGS: dict[str, Any] = {"sycl": SyclScheduling, "vulkan": VulkanScheduling}
_CORRECTIONS = {Stage.EARLY_JOINT: extreme_gradients.store_compared_elements, Stage.POST_GRAD: arg_reductions.flatten}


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
        if self._stage is Stage.EARLY_POST_GRAD and not _disables_all(self._settings):
            take_library_calls(graph)
        if self._stage in _CORRECTIONS and corrects_stock(self._settings):
            _CORRECTIONS[self._stage](graph)
        if self._stage in placement.PASSES:
            placement.PASSES[self._stage](graph)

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
    return not _disables_all(settings) or settings.target != "auto"


def _disables_all(settings: Settings) -> bool:
    return set(settings.disabled) == set(FAMILIES)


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
    claims = [_SCHEDULINGS[settings.target].claim_nodes] if settings.target in _SCHEDULINGS else []
    before_fusion = [order_asserts, let_window_kernels_fill_cats]
    passes[_BEFORE_FUSION] = SchedulerPass(_BEFORE_FUSION, settings, before_fusion, claims)
    if settings.check != "off":
        passes[_AFTER_FUSION] = SchedulerPass(_AFTER_FUSION, settings, [batch_lone_checks])
    return passes


def _retarget(node: fx.Node, op: Callable[..., Any], args: tuple[Any, ...]) -> None:
    orphans = node.all_input_nodes
    node.target, node.args, node.kwargs = op, args, {}
    erase_unused(orphans)
