"""Makes the values that an assert depends on those of eager, so that it fails exactly when it fails there.

Each half-precision result is rounded, since an overflow in any step can reach the condition. All of its users get
the rounded value, or one side of a comparison could be rounded and the other not.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import unset_fake_temporarily

from inductor_ext.codegen.target import uses_triton
from inductor_ext.lowerings import neighbours
from inductor_ext.lowerings.assert_conditions import nan_unless_finite
from inductor_ext.lowerings.family import FLOAT_DTYPES, call_beside, define_op
from inductor_ext.lowerings.ir_helpers import is_computed, storage_of, tensor
from inductor_ext.lowerings.rounding import unmerged, with_rounding

aten = torch.ops.aten

_CAST = torch.ops.prims.convert_element_type.default
_HALVES = (torch.float16, torch.bfloat16)
_PRODUCTS = (aten.mul, aten.div, aten.pow, _CAST.overloadpacket)
_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
# These only move or select elements, so their results need no rounding unless they also cast.
_EXACT = (
    *(aten.abs, aten.neg, aten.relu, aten.where, aten.maximum, aten.minimum, aten.amax, aten.amin),
    *(aten.clone, aten.copy, aten.cat, aten.repeat, aten.flip, aten.index, aten.gather, aten.embedding),
    *(aten.index_put, aten._unsafe_index_put, aten.scatter, aten.scatter_add, aten.scatter_reduce),
    *(aten.slice_scatter, aten.select_scatter, aten.as_strided_scatter, aten.diagonal_scatter),
)
_HIDDEN = "inductor_ext_hidden_cast"


def _lower(x: ir.TensorBox, is_shared: bool) -> ir.TensorBox:
    """``is_shared`` says that ``x`` reaches a condition along several paths, all of which must see the same bits."""
    if not is_computed(x) and not isinstance(storage_of(x), ir.TemplateBuffer):
        return x  # it is read from memory
    dtype, has_triton = x.get_dtype(), uses_triton(x.get_device_or_error())
    # LLVM turns a product that is rounded to half precision into a half-precision product, and merges that into a sum.
    may_be_half_product = dtype in _HALVES and _packet(V.graph.current_node.all_input_nodes[0]) in _PRODUCTS
    may_merge = has_triton and (is_shared or may_be_half_product)
    result = tensor(with_rounding(unmerged(x) if may_merge else x))
    # On a CPU, the scalar and the vector form of a function such as cos differ in the last bit. One element is always
    # computed as a scalar, and to store it would make a GPU's graph wait for the C++ compiler.
    if is_shared and not has_triton and x.get_numel() != 1:
        result.realize()
    return result


round_as_stored = define_op(
    "round_as_stored(Tensor x, bool is_shared) -> Tensor",
    eager=lambda x, is_shared: x.clone(),
    fake=lambda x, is_shared: x.clone(),
    lowering=_lower,
    why_aten=lambda *args: None,
    tags=(torch.Tag.pointwise,),
)


def round_operands(conditions: list[fx.Node]) -> None:
    """Works on the post-grad graph, after the patterns that a rounding in their midst would keep from matching."""
    for node in _ancestors(conditions):
        if _packet(node) in _COMPARISONS:
            _compare_in_common_type(node)
    near = _ancestors(conditions, through=_is_fusible)
    for node in _ancestors(conditions):
        if _dtype(node) not in FLOAT_DTYPES or not _is_computation(node):
            continue
        is_shared = node in near and _paths(node, near) > 1
        if is_shared or (_dtype(node) in _HALVES and not _is_exact(node)):
            users = list(node.users)
            rounding = call_beside(node, round_as_stored, node, is_shared)
            for user in users:
                user.replace_input_with(node, rounding)


def hide_casts(joint: fx.Graph) -> None:
    """Stock would merge a cast to half precision with the cast after it. Under another name the first one stays."""
    asserts = joint.find_nodes(op="call_function", target=aten._assert_async.msg)
    node: Any
    for node in _ancestors(asserts):
        is_narrowing = (
            node.target is _CAST and node.args[1] in FLOAT_DTYPES[:3] and _dtype(node.args[0]) != node.args[1]
        )
        if is_narrowing and any(user.target is _CAST for user in node.users):
            node.target, node.args, node.kwargs = aten._to_copy.default, node.args[:1], {"dtype": node.args[1]}
            node.meta[_HIDDEN] = True


def restore_casts(joint: fx.Graph) -> None:
    for node in joint.nodes:
        if node.meta.pop(_HIDDEN, False) and node.target is aten._to_copy.default:
            node.target, node.args, node.kwargs = _CAST, (*node.args, node.kwargs["dtype"]), {}


def _ancestors(nodes: Iterable[fx.Node], through: Callable[[fx.Node], bool] = lambda node: True) -> dict[fx.Node, None]:
    """``nodes`` and what they are computed from, as an ordered set."""
    pending = list(nodes)
    found: dict[fx.Node, None] = {}
    while pending:
        if (node := pending.pop()) not in found and through(node):
            found[node] = None
            pending += node.all_input_nodes
    return found


def _paths(node: fx.Node, among: dict[fx.Node, None]) -> int:
    return sum(reader in among for reader in neighbours.readers(node))


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _dtype(node: Any) -> torch.dtype | None:
    value = node.meta.get("val")
    return value.dtype if isinstance(value, Tensor) else None


def _is_computation(node: Any) -> bool:
    """Whether ``node`` is a new tensor that a kernel may keep in registers."""
    op = node.args[0].target if node.target is operator.getitem else node.target
    is_known = isinstance(op, OpOverload) and op.namespace in ("aten", "prims", round_as_stored.namespace)
    return is_known and not op.is_view and not op._schema.is_mutable and op not in (round_as_stored, nan_unless_finite)


def _is_exact(node: fx.Node) -> bool:
    floats = {dtype for dtype in map(_dtype, node.all_input_nodes) if dtype in FLOAT_DTYPES}
    return _packet(node) in _EXACT and floats == {_dtype(node)}


def _is_fusible(node: fx.Node) -> bool:
    """No exact relation between two values survives a matrix product or a convolution."""
    return _packet(node) not in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution)


def _compare_in_common_type(node: Any) -> None:
    """Eager rounds a number, or a tensor of a lesser kind, to the half-precision type that it is compared with."""
    values = fx.map_arg(node.args, lambda each: each.meta["val"])
    if not all(isinstance(each, (Tensor, int, float)) for each in values):
        return
    if (common := torch.result_type(*values)) in _HALVES:
        node.args = tuple(_converted(each, common, node) for each in node.args)


def _converted(operand: Any, dtype: torch.dtype, user: fx.Node) -> Any:
    if isinstance(operand, fx.Node):
        return operand if _dtype(operand) in (dtype, None) else call_beside(user, _CAST, operand, dtype)
    with unset_fake_temporarily():
        return torch.tensor(operand, dtype=torch.float64, device="cpu").to(dtype).item()
