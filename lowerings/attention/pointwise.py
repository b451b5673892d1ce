"""Translates a pointwise node of the graph into a term of a formula."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from inductor_ext._core.dtypes import HALF_DTYPES, compute_dtype
from inductor_ext._core.nodes import packet_of
from inductor_ext.codegen.common.formula import Term, apply, cast, constant, where
from inductor_ext.lowerings.common.provenance import CAST

aten = torch.ops.aten

_COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])
_TESTS = frozenset(["isnan", "isinf", "signbit", "logical_not", "logical_and", "logical_or", "logical_xor"])
_ARITHMETIC = frozenset(
    """
    add sub mul div neg abs sign relu maximum minimum clamp_min clamp_max floor ceil trunc round reciprocal remainder
    fmod bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift copysign
    """.split()  # noqa: SIM905
)
# A GPU takes many instructions for each of these.
COSTLY = frozenset(
    """
    exp exp2 expm1 log log2 log10 log1p sqrt rsqrt pow tanh sigmoid erf erfc erfinv sin cos tan asin acos atan atan2
    sinh cosh asinh acosh atanh hypot lgamma
    """.split()  # noqa: SIM905
)
_TYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64)


def is_translatable(node: fx.Node) -> bool:
    """Whether ``node`` is an op that stock always lowers to scalar code, on types that our kernels hold."""
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    if not isinstance(values[0], torch.Tensor):
        return False
    if any(isinstance(each, torch.Tensor) and compute_dtype(each.dtype) not in _TYPES for each in values):
        return False
    if node.target in (CAST, torch.ops.prims.fma.default, aten.where.self):
        return True
    name = _name(node)
    if name in COSTLY:
        return values[0].is_floating_point()  # Stock leaves some powers of integers to ATen.
    has_options = not node.kwargs.keys() <= {"alpha", "rounding_mode"}
    return not has_options and any(name in names for names in (_COMPARISONS, _TESTS, _ARITHMETIC))


def translate(node: Any, term_of: Callable[[fx.Node], Term]) -> Term:
    """Returns the term for a node that ``is_translatable``. ``term_of`` gives the terms of its operands."""
    dtype, name = node.meta["val"].dtype, _name(node)

    def operand(argument: Any, common: torch.dtype) -> Term:
        return cast(term_of(argument), common) if isinstance(argument, fx.Node) else constant(argument, common)

    if node.target is CAST:
        return converted(term_of(node.args[0]), node.args[0].meta["val"].dtype, dtype)
    if node.target is aten.where.self:
        return where(operand(node.args[0], torch.bool), *(operand(each, dtype) for each in node.args[1:]))
    if name in _TESTS:
        return Term(name, tuple(map(term_of, node.args)), torch.bool)
    if name in _COMPARISONS:
        common = torch.result_type(*fx.map_arg(node.args, lambda each: each.meta["val"]))
        return Term(name, tuple(converted(operand(each, common), None, common) for each in node.args), torch.bool)
    first, *others = (operand(each, dtype) for each in node.args)
    if node.target is torch.ops.prims.fma.default:
        return apply("add", apply("mul", first, others[0]), others[1])
    if "alpha" in node.kwargs:
        return apply(name, first, apply("mul", others[0], operand(node.kwargs["alpha"], dtype)))
    if name == "pow" and not isinstance(node.args[1], fx.Node):
        return Term(name, (first, node.args[1]), first.dtype)  # Stock multiplies a small whole power out.
    name = "half_tanh" if name == "tanh" and dtype in HALF_DTYPES else name
    return Term(name, (first, *others), first.dtype, tuple(item for item in node.kwargs.items() if item[1]))


def converted(term: Term, source: torch.dtype | None, dtype: torch.dtype) -> Term:
    """Returns ``term`` cast to ``dtype``.

    Scores keep their float32 accuracy. A constant or a bias is rounded as eager rounds it, because the rounding can
    turn a mask's finite value into -inf.
    """
    if dtype not in HALF_DTYPES:
        return cast(term, dtype)
    if term.op == "constant":
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            return constant(torch.tensor(term.number, dtype=torch.float64, device="cpu").to(dtype).item())
    is_exact = source in (None, dtype, torch.bool) or bool(term.givens)
    return cast(term, dtype) if is_exact else Term("rounded", (cast(term, dtype), dtype), torch.float32)


def _name(node: fx.Node) -> str:
    namespace, _, name = str(packet_of(node)).partition(".")
    return name if namespace == "aten" else ""
