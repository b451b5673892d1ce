"""Finds what a call changes, and puts it back: tensors, gradients, attributes of objects, and random generators."""

import collections
import contextlib
import functools
import inspect
import math
import types
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from inductor_ext._reports.contents import contents, is_array, slot_values, slots_of

_NOT_STATE = (type, types.ModuleType, types.FunctionType, torch._ops.OperatorBase, torch._ops.OpOverloadPacket)


class State(TorchDispatchMode):
    """Records what a call changes. As a dispatch mode it sees every write, even to a tensor that a closure holds."""

    supports_higher_order_operators = True

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        super().__init__()
        self.devices: set[torch.device] = set()
        self.float_types: set[torch.dtype] = set()
        self.is_random = False
        self._made: set[int] = set()  # The call allocated these storages.
        self._read: dict[int, int] = {}  # It holds the bytes that were read from each storage.
        self._written: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # Each is the tensor, an alias and its old values.
        self._versions: dict[Tensor, int] = {}
        self._gradients: dict[Tensor, Tensor | None] = {}
        self._containers: list[tuple[Any, Any]] = []  # Each comes with a shallow copy.
        self._slots: list[tuple[Any, dict[str, Any]]] = []  # Each comes with the old values of its slots.
        self._arrays: list[tuple[Any, Any]] = []  # Each NumPy array comes with a copy.
        self._visited: dict[int, Any] = {}
        self._generators: dict[torch.Generator, Tensor] = {}
        self._keep_generator(torch.default_generator)
        self._args, self._kwargs, self._own = args, kwargs, (fn, *_captured(fn))
        self._keep_objects(self._args, self._kwargs, self._own)

    @property
    def existing(self) -> Container[int]:
        """The ids of the objects that the call can reach and did not make."""
        return self._visited

    def contents(self) -> dict[str, Any]:
        """Returns, by path, all that the arguments hold now, and the tensors that the module or the function holds.

        A module's other attributes are left out. They are often bookkeeping that is meant to differ when compiled.
        """
        own = contents("state", self._own, self.existing)
        tensors = {path: each for path, each in own.items() if isinstance(each, Tensor)}
        keywords = contents("keywords", self._kwargs, self.existing)
        return {**contents("arguments", self._args, self.existing), **keywords, **tensors}

    @property
    def gpus(self) -> list[torch.device]:
        """The accelerators that the call uses."""
        return sorted((device for device in self.devices if device.type in ("cuda", "xpu")), key=str)

    @property
    def written(self) -> list[Tensor]:
        return [tensor for tensor, _, _ in self._written.values()]

    @property
    def bytes_read(self) -> int:
        return sum(self._read.values())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Records the first call, which runs in eager. We assume that later calls change the same things."""
        hook = nn.modules.module.register_module_forward_pre_hook(lambda module, args: self._keep_objects(module))
        try:
            with torch.compiler.set_stance("force_eager"), self:
                yield
        finally:
            hook.remove()
            self._containers = [(now, before) for now, before in self._containers if not _holds_the_same(now, before)]
            self._slots = [
                (now, before) for now, before in self._slots if not _holds_the_same(slot_values(now), before)
            ]
            self._arrays = [(now, before) for now, before in self._arrays if now.tobytes() != before.tobytes()]

    def restore(self) -> None:
        for container, before in self._containers:
            container.clear()
            (container.update if isinstance(container, (dict, set)) else container.extend)(before)
        for item, before in self._slots:
            for name, slot in slots_of(item).items():
                slot.__set__(item, before.get(name))
                if name not in before:
                    slot.__delete__(item)
        for array, before in self._arrays:
            array[...] = before
        for tensor, alias, values in reversed(self._written.values()):
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                if not tensor.is_set_to(alias):
                    tensor.data = alias
                alias.copy_(values)
        # A graph of the user's that has saved these tensors would otherwise refuse to run backward.
        torch._C._autograd._unsafe_set_version_counter(tuple(self._versions), tuple(self._versions.values()))
        for tensor, gradient in self._gradients.items():
            tensor.grad = gradient
        for generator, before in self._generators.items():
            generator.set_state(before)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        for device in {each.device for each in given} | {torch.device(kwargs.get("device") or "cpu")}:
            self._keep_device(device)
        if isinstance(func, torch._ops.OpOverload):
            self.is_random |= torch.Tag.nondeterministic_seeded in func.tags and _may_draw(func, args, kwargs)
            self._keep_objects(kwargs.get("generator"))
            for tensor in _to_be_written(func, args, kwargs):
                self._keep_values(tensor)
            for tensor in given if not func.is_view else ():
                self._count_read(tensor)
        result = func(*args, **kwargs)
        made = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
        self._made |= set(map(_storage, made)) - set(map(_storage, given))
        self.float_types |= {each.dtype for each in given + made if each.is_floating_point()}
        return result

    def _count_read(self, tensor: Tensor) -> None:
        if (storage := _storage(tensor)) not in self._made:
            if tensor.layout == torch.strided and not tensor.is_nested:
                elements = math.prod(size for size, stride in zip(tensor.shape, tensor.stride()) if stride)
            else:
                elements = tensor.numel()
            self._read[storage] = max(self._read.get(storage, 0), elements * tensor.element_size())

    def _keep_values(self, tensor: Tensor) -> None:
        if _storage(tensor) not in self._made and id(tensor) not in self._written:
            self._written[id(tensor)] = tensor, tensor.detach(), tensor.detach().clone()
            if not tensor.is_inference():
                self._versions.setdefault(tensor, tensor._version)

    def _keep_device(self, device: torch.device) -> None:
        if device.type in ("cuda", "xpu"):
            module = torch.get_device_module(device)
            module.init()
            device = torch.device(device.type, module.current_device() if device.index is None else device.index)
            self._keep_generator(module.default_generators[device.index])
        self.devices.add(device)

    def _keep_generator(self, generator: torch.Generator) -> None:
        if generator not in self._generators:
            self._generators[generator] = generator.get_state()

    def _keep_objects(self, *roots: Any) -> None:
        pending = list(roots)
        while pending:
            item = pending.pop()
            if id(item) in self._visited:
                continue
            self._visited[id(item)] = item
            if isinstance(item, _NOT_STATE) or type(item).__module__ == "logging":
                continue
            if nn.parameter.is_lazy(item):
                raise ValueError("the model has lazy parameters, which a call would create; call it once first")
            if isinstance(item, Tensor):
                if item.is_leaf and item.requires_grad:
                    self._gradients[item] = item.grad
            elif isinstance(item, torch.Generator):
                self._keep_generator(item)
            elif is_array(item):
                if item.flags.writeable:
                    self._arrays.append((item, item.copy()))
            else:
                pending += self._keep_parts(item)

    def _keep_parts(self, item: Any) -> list[Any]:
        """Notes the items and the attributes of an object, which may have both, and returns them."""
        parts: list[Any] = []
        if isinstance(item, (dict, list, set, collections.deque)):
            self._containers.append((item, dict(item) if isinstance(item, dict) else list(item)))
        if isinstance(item, (dict, list, set, collections.deque, tuple, frozenset)):
            parts += [*item, *item.values()] if isinstance(item, dict) else item
        if isinstance(attributes := getattr(item, "__dict__", None), dict):
            parts.append(attributes)
        if slots_of(item):
            self._slots.append((item, slot_values(item)))
            parts += slot_values(item).values()
        return parts


def _captured(fn: Any) -> list[Any]:
    """Returns the objects that a function reaches other than through its arguments."""
    if isinstance(fn, functools.partial):
        return [fn.args, fn.keywords, fn.func, *_captured(fn.func)]
    if inspect.ismethod(fn):
        return [fn.__self__]
    if not inspect.isfunction(fn):
        return []
    fn = inspect.unwrap(fn)
    cells = inspect.getclosurevars(fn) if inspect.isfunction(fn) else None
    return [*cells.nonlocals.values(), *cells.globals.values()] if cells else [fn]


def _holds_the_same(now: Any, before: Any) -> bool:
    def identities(container: Any) -> list[int]:
        return list(map(id, [*container, *container.values()] if isinstance(container, dict) else container))

    return identities(now) == identities(before)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def _named(op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {**{each.name: value for each, value in zip(op._schema.arguments, args)}, **kwargs}


def _to_be_written(op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """``SchemaInfo`` also knows the writes that schemas leave out, such as batch norm's to its running statistics."""
    schema, named = torch._C._SchemaInfo(op._schema), _named(op, args, kwargs)
    if isinstance(named.get("training"), bool):
        schema.add_argument_value("training", named["training"])
    written = [value for name, value in named.items() if schema.is_mutable(name)]
    return [each for each in tree_leaves(written) if isinstance(each, Tensor)]


def _may_draw(op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Attention ops are tagged as random even when their dropout is off."""
    has_dropout = any(each.name == "dropout_p" for each in op._schema.arguments)
    return not has_dropout or bool(_named(op, args, kwargs).get("dropout_p"))
