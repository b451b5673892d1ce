"""Works out the FLOPs and bytes of one traced call, from the shapes and scalars that the profiler recorded."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from inductor_ext._flops import ops
from inductor_ext._flops.cost import Cost
from inductor_ext._flops.formulas import FORMULAS

_ELEMENT_BYTES = {
    name: size
    for size, names in {
        1: ("bool", "signed char", "unsigned char"),
        2: ("c10::Half", "c10::BFloat16", "short int", "short", "short unsigned int", "c10::Float16"),
        4: ("float", "int", "unsigned int", "c10::complex<c10::Half>"),
        8: ("double", "long int", "long", "long long", "__int64", "long unsigned int", "c10::complex<float>"),
        16: ("c10::complex<double>",),
    }.items()
    for name in names
}
_KEEPS_SIZE = re.compile(r"aten::\w*(softmax|(batch|layer|group|rms)_norm)(_backward\w*)?")
_ITEM = r"(0|-?[1-9]\d*|True|False)"
_INTEGERS_OR_BOOLS = re.compile(rf"{_ITEM}|\[({_ITEM}(, {_ITEM})*)?\]")
_UNRECORDED = object()
_IMPOSSIBLE_COUNT = 2**58  # Below this, a number of elements times their size fits the database's integers.


class Operand(NamedTuple):
    shape: Sequence[int]
    element_bytes: int
    elements: int  # This counts distinct elements, so a broadcast dimension adds none.


class CallCost(NamedTuple):
    flops: int | None
    bytes: int | None


def cost_of(name: str, recorded: Mapping[str, Any]) -> CallCost:
    """If the trace lacks an argument that the formula needs, the call stays uncounted."""
    if ops.is_bookkeeping(name):
        return CallCost(None, 0)
    shapes, types = recorded.get("Input Dims", ()), recorded.get("Input type", ())
    strides, scalars = (recorded.get(key) or [""] * len(shapes) for key in ("Input Strides", "Concrete Inputs"))
    tensors = [_operand(*each) for each in zip(shapes, types, strides)]
    operands = [each for each in tensors if each]
    if not operands:
        return CallCost(None, None)
    values = [
        shape if tensor or (kind == "TensorList" and shape) else _scalar(text)
        for shape, kind, tensor, text in zip(shapes, types, tensors, scalars)
    ]
    cost = _by_formula(name, values)
    if "TensorList" in types:  # The trace does not record the types in a list of tensors.
        return CallCost(cost.flops if cost else None, None)
    read = sum(each.elements * each.element_bytes for each in operands)
    if cost:
        return CallCost(cost.flops, read + cost.written * operands[0].element_bytes + 8 * cost.indices)
    if ops.has_tag(name, torch.Tag.pointwise):
        largest = max(operands, key=lambda each: (math.prod(each.shape), each.element_bytes))
        return CallCost(None, read + _broadcast_elements(operands) * largest.element_bytes)
    if _KEEPS_SIZE.fullmatch(name):
        return CallCost(None, read + math.prod(operands[0].shape) * operands[0].element_bytes)
    writes_little_else = ops.has_tag(name, torch.Tag.reduction) or name in ("aten::copy_", "aten::fill_", "aten::zero_")
    return CallCost(None, read if writes_little_else else None)


def _by_formula(name: str, values: Sequence[Any]) -> Cost | None:
    """Applies the op's formula. Returns None if there is none, or if the recorded arguments make no sense.

    Such arguments are no fault of the file, because the profiler also records a call that raised and was caught.
    """
    if name not in FORMULAS:
        return None
    try:
        cost = FORMULAS[name](_Recorded(ops.by_name(name, values, {})))
    except (LookupError, ValueError, TypeError, ArithmeticError, RuntimeError):
        return None
    return cost if cost and all(0 <= each < _IMPOSSIBLE_COUNT for each in cost) else None


class _Recorded(dict[str, Any]):
    """The arguments of a call. Reading one that the trace lacks raises, so that no default stands in for it."""

    def __getitem__(self, name: str) -> Any:
        if (value := super().__getitem__(name)) is _UNRECORDED:
            raise KeyError(name)
        return value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


def _operand(shape: Sequence[int], type_name: str, strides: Sequence[int]) -> Operand | None:
    size = _ELEMENT_BYTES.get(type_name, 1 if type_name.startswith(("c10::Float8", "c10::Float4")) else 0)
    distinct = [extent for extent, stride in zip(shape, strides or [1] * len(shape)) if stride or not extent]
    return Operand(shape, size, math.prod(distinct)) if size else None


def _scalar(text: str) -> Any:
    return json.loads(text.lower()) if _INTEGERS_OR_BOOLS.fullmatch(text) else _UNRECORDED


def _broadcast_elements(operands: Sequence[Operand]) -> int:
    rank = max(len(each.shape) for each in operands)
    along = ([each.shape[-dim] for each in operands if len(each.shape) >= dim] for dim in range(1, rank + 1))
    return math.prod(0 if 0 in sizes else max(sizes) for sizes in along)
