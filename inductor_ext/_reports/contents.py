"""Takes any Python value apart into tensors and plain values, each named by its path, such as ``output.cache[0]``."""

import collections
import contextlib
import enum
import logging
import struct
import sys
import types
import weakref
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# A value of exactly one of these types can be compared with ``==``.
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented))
_TORCH_SCALARS = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme)
# These belong to the program and not to a result, and so have to be the very same object in each run.
_DEFINITIONS = (type, enum.Enum, types.ModuleType, types.CodeType, logging.Logger)
_OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_SEQUENCES = (list, tuple, collections.deque)
_ARRAY_VALUES = "[...]"  # This ends the path of the tensor that holds a NumPy array's values.
_POINTER_BYTES = struct.calcsize("P")


@dataclass(frozen=True)
class Form:
    """Stands for a container or an object, whose parts follow under longer paths."""

    description: str


@dataclass(frozen=True)
class Unchecked:
    """Stands for a value whose contents cannot be read."""

    description: str


@dataclass(frozen=True)
class Existing:
    """Stands for an object that existed before the call, and that we do not look into."""

    identity: int


Parts = list[tuple[str, Any]]  # Each part comes with the text that it adds to the path.


def contents(name: str, value: Any, existing: Container[int] = ()) -> dict[str, Any]:
    """Maps each path in ``value`` to a tensor, a plain value, or one of this module's three stand-ins.

    NumPy arrays become tensors. ``existing`` holds the ids of objects that were there before the call: those of them
    that are more than their attributes, such as locks and functions, are taken on their identity.
    """
    found: dict[str, Any] = {}
    seen: dict[int, tuple[str, Any]] = {}  # It keeps each object alive, so that no id is used twice.
    pending = [(name, value)]
    while pending:
        path, item = pending.pop()
        if id(item) in seen:
            found[path] = Form(f"the same object as {seen[id(item)][0]}")
            continue
        found[path], parts = _opened(item, existing)
        # Whether two equal values of these types are one object means nothing, and no cycle consists of them alone.
        if parts and not isinstance(item, (tuple, frozenset, slice, types.MethodType, Tensor)) and not is_array(item):
            seen[id(item)] = path, item
        pending += [(path + step, part) for step, part in reversed(parts)]
    return found


def float_types_of_arrays(found: Mapping[str, Any]) -> set[torch.dtype]:
    """Returns the floating-point types of the NumPy arrays in a result of ``contents``."""
    arrays = [each for path, each in found.items() if path.endswith(_ARRAY_VALUES) and isinstance(each, Tensor)]
    return {each.dtype.to_real() for each in arrays if each.is_floating_point() or each.is_complex()}


def is_array(value: Any) -> bool:
    """Whether ``value`` is a NumPy array or scalar. NumPy is optional, and there are none unless it is imported."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic))


def slots_of(value: Any) -> dict[str, types.MemberDescriptorType]:
    """Returns the descriptors of the slots that the classes of ``value`` declare, whether or not they are set."""
    classes = [each for each in type(value).__mro__ if "__slots__" in vars(each)]
    members = [(name, member) for each in reversed(classes) for name, member in vars(each).items()]
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def slot_values(value: Any) -> dict[str, Any]:
    values = {}
    for name, slot in slots_of(value).items():
        with contextlib.suppress(AttributeError):  # Python raises this for a slot that is not set.
            values[name] = slot.__get__(value)
    return values


def _opened(item: Any, existing: Container[int]) -> tuple[Any, Parts]:
    kind = type(item).__qualname__
    if isinstance(item, Tensor):
        return _opened_tensor(item)
    if is_array(item):
        return _opened_array(item)
    if _is_plain(item) and not isinstance(item, tuple):
        return item, []
    if isinstance(item, (dict, types.MappingProxyType)):
        parts = list(_entries(item))
    elif isinstance(item, _SEQUENCES):
        parts = [(f"[{index}]", each) for index, each in enumerate(item)]
    elif isinstance(item, (set, frozenset)):
        if not all(_is_plain(each) or id(each) in existing for each in item):
            return Unchecked(f"a {kind} of objects, which have no order to pair them by"), []
        members = sorted(repr(each) if _is_plain(each) else f"object {id(each)}" for each in item)
        parts = [(f"{{{member}}}", Form("a member")) for member in members]
    elif not _has_hidden_state(item):
        parts = []
    elif id(item) in existing:
        return Existing(id(item)), []
    else:
        try:
            parts = _hidden_parts(item)
        except Exception as error:  # A class may refuse to be pickled with any exception.
            return Unchecked(f"a {kind}, whose state is hidden ({error})"), []
    return Form(f"a {kind}"), parts + _attributes(item)


def _opened_tensor(tensor: Tensor) -> tuple[Any, Parts]:
    if tensor.is_meta:
        return Unchecked("a meta tensor, which has no values"), []
    if tensor.is_nested:
        return Form("a nested tensor"), [(f"[{index}]", each) for index, each in enumerate(tensor.unbind())]
    if tensor.is_quantized:
        return Form(f"a tensor of {tensor.dtype}"), [(".dequantize()", tensor.dequantize())]
    return tensor, []


def _opened_array(value: Any) -> tuple[Any, Parts]:
    """A scalar counts as an array with no dimensions, which is what Dynamo returns in its place."""
    array = sys.modules["numpy"].asarray(value)
    if array.dtype.kind in "biufc":
        # Torch has no extended precision and no foreign byte order.
        dtype = {"g": "d", "G": "D"}.get(array.dtype.char, f"={array.dtype.kind}{array.dtype.itemsize}")
        values: Any = torch.from_numpy(array.astype(dtype, order="C"))
    else:
        values = array.tolist()
    return Form(f"a NumPy array of {array.dtype}{list(array.shape)}"), [(_ARRAY_VALUES, values), *_attributes(value)]


def _is_plain(item: Any) -> bool:
    if type(item) is tuple:
        return all(map(_is_plain, item))
    if isinstance(item, types.BuiltinFunctionType):  # A method such as ``tensor.add`` has this type too.
        return item.__self__ is None or isinstance(item.__self__, _DEFINITIONS)
    return type(item) in (*_SCALARS, *_TORCH_SCALARS, Form) or isinstance(item, (*_DEFINITIONS, *_OPERATORS))


def _entries(mapping: Any) -> Iterator[tuple[str, Any]]:
    """Plain keys name their values, in any order. Other keys have no stable name, and are paired by position."""
    yield from sorted(((f"[{key!r}]", value) for key, value in mapping.items() if _is_plain(key)), key=lambda x: x[0])
    for index, entry in enumerate(mapping.items()):
        if not _is_plain(entry[0]):
            yield f".items()[{index}]", entry


def _attributes(item: Any) -> Parts:
    """Returns the attributes sorted by name, because Dynamo may set them in another order than eager does."""
    attributes = {**(vars(item) if type(item).__dictoffset__ else {}), **slot_values(item)}
    return [(f".{name}", attributes[name]) for name in sorted(attributes, key=str)]


def _has_hidden_state(item: Any) -> bool:
    """Whether an instance is larger than its attributes need, as it is when a base class is written in C."""
    kind = type(item)
    pointers = len(slots_of(item)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return bool(kind.__itemsize__) or kind.__basicsize__ > object.__basicsize__ + pointers * _POINTER_BYTES


def _hidden_parts(item: Any) -> Parts:
    """Most classes that are written in C give their state to ``pickle``. A few kinds that do not are read directly."""
    if isinstance(item, types.FunctionType):
        cells = zip(item.__code__.co_freevars, item.__closure__ or ())
        captured = {name: cell.cell_contents for name, cell in cells}
        defaults = item.__defaults__ or (), item.__kwdefaults__ or {}
        return [(".__code__", item.__code__), (".__defaults__", defaults), (".__closure__", captured)]
    if isinstance(item, types.MethodType):
        return [(".__func__", item.__func__), (".__self__", item.__self__)]
    if isinstance(item, weakref.ref):
        return [("()", item())]
    reduced = item.__reduce_ex__(4)
    if isinstance(reduced, str):  # Such a string is the name of a global.
        return [(".__reduce__()", reduced)]
    # The first element only rebuilds the object, and the fourth and fifth are iterators over its items.
    return [(".__reduce__()", (*reduced[1:3], *(list(each or ()) for each in reduced[3:5])))]
