"""Wraps the user's call so that it can be run and compiled many times, and leave no trace."""

import contextlib
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.guards import DeletedGuardManagerWrapper
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_ext._core.compat import precompile, versions
from inductor_ext._reports.contents import contents
from inductor_ext._reports.state import State


@dataclasses.dataclass(frozen=True)
class Results:
    returned: Any
    argument_gradients: Sequence[Tensor | None]
    parameter_gradients: Sequence[Tensor | None]  # These belong to every other tensor that requires a gradient.

    @functools.cached_property
    def outputs(self) -> dict[str, Any]:
        """The returned values, by path. They are found on demand, so that this adds nothing to a call's time."""
        return _outputs(self.returned)


class Subject:
    """A function with its arguments. Entering it makes one call in eager, to learn what has to be restored."""

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], backward: bool, kwargs: Mapping[str, Any] | None = None
    ) -> None:
        if not callable(fn):
            raise TypeError(f"the first argument must be a function or a module, not {type(fn).__name__}")
        self.fn = fn
        self.args, self.kwargs = tuple(args), dict(kwargs or {})
        if _has_history(inputs := (self.args, self.kwargs)):
            self.args, self.kwargs = tree_map_only(Tensor, _without_history, inputs)
        self._backward = backward
        self._arguments: list[Tensor] = []
        self._parameters: list[Tensor] = []
        self._seeds: dict[str, Tensor] = {}  # These are the gradients of the outputs, by path.
        self.state = State(fn, self.args, self.kwargs)

    def __enter__(self) -> "Subject":
        try:
            with self.state.watching(), self.grad_mode():
                returned = self.fn(*self.args, **self.kwargs)
            outputs = _outputs(returned)  # This comes before the restoring, since an argument may have been returned.
            self.state.restore()
            if self._backward:
                self._plan_backward(outputs)
        except BaseException:
            self.state.restore()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.state.restore()

    def call(self, fn: Callable[..., Any]) -> Results:
        """Makes one call, which the caller must undo by restoring the state. It sets no ``.grad``."""
        with self.grad_mode():
            returned = fn(*self.args, **self.kwargs)
        if not self._backward:
            return Results(returned, [], [])
        # An output that has gone missing or lost its history is left out, and shows as a difference from eager.
        outputs = _differentiable(_outputs(returned))
        paths = [path for path in self._seeds if path in outputs]
        roots, seeds = [outputs[path] for path in paths], [self._seeds[path] for path in paths]
        # The backward has to run on this thread, which is the one that is being watched, counted or profiled.
        with torch.autograd.set_multithreading_enabled(False):
            gradients = list(torch.autograd.grad(roots, self._arguments + self._parameters, seeds, allow_unused=True))
        return Results(returned, gradients[: len(self._arguments)], gradients[len(self._arguments) :])

    def eager(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch.compiler.set_stance("force_eager"):
            return self.fn(*args, **kwargs)

    @contextlib.contextmanager
    def compiled(
        self,
        backend: str | Callable[..., Any],
        dynamic: bool | None = None,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Iterator[Callable[..., Any]]:
        """Compiles the function, and afterwards removes every graph that this compile added to Dynamo's caches.

        Dynamo keeps its graphs on code objects, so the entry function gets a new code object.
        """
        fn = self.fn

        def entry(*args: Any, **kwargs: Any) -> Any:
            return fn(*args, **kwargs)

        fresh = types.FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
        if backend == "inductor":
            compiler: Any = torch._TorchCompileInductorWrapper(mode, dict(options or {}), dynamic)
        else:
            compiler = torch._TorchCompileWrapper(backend, mode, dict(options or {}), dynamic)

        def unlike_any_other(graph: torch.fx.GraphModule, inputs: Any) -> Any:
            """This backend equals no other. After a graph break, Dynamo would otherwise reuse the user's own graphs."""
            return compiler(graph, inputs)

        limit = torch._dynamo.config.accumulated_recompile_limit
        try:
            # With automatic dynamic shapes off, Dynamo neither uses nor updates its memory of sizes.
            with (
                torch._dynamo.config.patch(automatic_dynamic_shapes=False, recompile_limit=limit),
                precompile.bypassed(),
            ):
                yield torch.compile(fresh, backend=unlike_any_other, dynamic=dynamic)
        finally:
            for code in filter(None, (reference() for reference in input_codes.seen)):
                _forget(code, unlike_any_other)

    def grad_mode(self) -> contextlib.AbstractContextManager[Any]:
        return torch.enable_grad() if self._backward else contextlib.nullcontext()

    def _plan_backward(self, outputs: Mapping[str, Any]) -> None:
        if not _differentiable(outputs):
            raise ValueError(
                "no output requires a gradient, so there is no backward; call requires_grad_() on an argument"
            )
        given = {id(each) for each in tree_leaves((self.args, self.kwargs))}
        for leaf in _leaves(list(_differentiable(outputs).values())):
            (self._arguments if id(leaf) in given else self._parameters).append(leaf)
        generator = torch.Generator().manual_seed(0)
        for path, output in _differentiable(outputs).items():
            seed = torch.randn(output.shape, generator=generator, device="cpu")
            self._seeds[path] = torch.empty_like(output).copy_(seed)


def keyword_inputs(inputs: Mapping[str, Any], kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Joins the keyword inputs that a report was given directly with those in its ``kwargs=``."""
    if twice := [name for name in kwargs or () if name in inputs]:
        raise TypeError(f"the input {twice[0]} was given both directly and in kwargs")
    return {**inputs, **(kwargs or {})}


def cause_of(error: Exception) -> str:
    """Describes an error, without the exception in which Dynamo wraps the errors of a backend."""
    cause = error.inner_exception if isinstance(error, BackendCompilerFailed) else error
    return f"it raised {type(cause).__name__}: {cause}"


def _has_history(args: Sequence[Any]) -> bool:
    return any(isinstance(each, Tensor) and each.grad_fn for each in tree_leaves(args))


def _without_history(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.grad_fn else tensor


def _outputs(returned: Any) -> dict[str, Any]:
    with torch.enable_grad():  # The parts of a nested tensor have to keep their history.
        return contents("output", returned)


def _differentiable(outputs: Mapping[str, Any]) -> dict[str, Tensor]:
    return {path: each for path, each in outputs.items() if isinstance(each, Tensor) and each.requires_grad}


def _leaves(outputs: Sequence[Tensor]) -> list[Tensor]:
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(each).node for each in outputs]
    seen: dict[Any, None] = {}
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = None
            pending += [parent for parent, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def _forget(code: types.CodeType, backend: Callable[..., Any]) -> None:
    """Removes our entries from Dynamo's cache for ``code``.

    Beside a user's own entries they cannot be removed, so there we only keep them from counting toward the limit.
    """
    entries = _debug_get_cache_entry_list(code)
    alive = [entry for entry in entries if not isinstance(entry.guard_manager, DeletedGuardManagerWrapper)]
    ours = [entry for entry in alive if getattr(entry.backend, "compiler_fn", None) is backend]
    if ours and len(ours) == len(alive):
        reset_code(code)
        return
    for entry in ours:
        dead = DeletedGuardManagerWrapper("it was compiled for a report")
        dead.id_matched_objs = {"inductor_ext": weakref.ref(Subject)}
        versions.invalidate(entry, dead)
