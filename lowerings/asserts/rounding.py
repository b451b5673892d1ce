"""Gives the values that an assert depends on the same bits as in eager, so that it fails exactly when eager's does.

Each half-precision result is rounded, since an overflow in any step can reach the condition. All of its users get the
rounded value. Otherwise one side of a comparison could be rounded and the other not.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import unset_fake_temporarily

from inductor_ext._core.dtypes import FLOAT_DTYPES, HALF_DTYPES
from inductor_ext._core.nodes import packet_of, storage_of
from inductor_ext.codegen.common.target import target_of
from inductor_ext.lowerings.asserts.conditions import nan_unless_finite
from inductor_ext.lowerings.common.family import define_op
from inductor_ext.lowerings.common.graph_edits import call_beside, pass_through
from inductor_ext.lowerings.common.graph_queries import readers
from inductor_ext.lowerings.common.ir_builders import tensor
from inductor_ext.lowerings.common.producers import is_computed, operations
from inductor_ext.lowerings.common.provenance import CAST, ancestors, dtype_of, is_computation, is_exact, is_fusible
from inductor_ext.lowerings.common.rounding import unmerged, with_rounding

aten = torch.ops.aten

_PRODUCTS = (aten.mul, aten.div, aten.pow, CAST.overloadpacket)
_COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
_HIDDEN = "inductor_ext_hidden_cast"
_SUMS = {"add", "sub"}
# These ops never multiply. Any other op may: a GPU computes a division or an exponential with a multiplication.
_FREE_OF_PRODUCTS = {*_SUMS, "constant", "where", "lt", "neg", "abs", "relu", "maximum", "minimum"}


def _lower(x: ir.TensorBox, is_shared: bool) -> ir.TensorBox:
    """``is_shared`` says that ``x`` reaches a condition along several paths, all of which must see the same bits."""
    if not is_computed(x) and not isinstance(storage_of(x), ir.TemplateBuffer):
        return x  # A value that is read from memory is rounded already.
    dtype = x.get_dtype()
    # LLVM turns a product that is rounded to half precision into a half-precision product, and merges that into a sum.
    may_be_half_product = dtype in HALF_DTYPES and packet_of(V.graph.current_node.all_input_nodes[0]) in _PRODUCTS
    may_merge = target_of(x).fuses_multiply_add and (is_shared or may_be_half_product)
    result = tensor(with_rounding(unmerged(x) if may_merge else x))
    if is_shared and _may_differ_when_recomputed(x):
        result.realize()
    return result


def _may_differ_when_recomputed(x: ir.TensorBox) -> bool:
    if target_of(x).fuses_multiply_add:
        # A GPU's compiler may merge a product into a sum in one kernel, and keep the two apart in another.
        used = operations(x)
        return bool(used & _SUMS and used - _FREE_OF_PRODUCTS)
    # On a CPU, the scalar and the vector form of a function such as cos differ in the last bit. One element is always
    # computed as a scalar, and to store it would make a GPU's graph wait for the C++ compiler.
    return x.get_numel() != 1


round_as_stored = define_op(
    "round_as_stored(Tensor x, bool is_shared) -> Tensor",
    eager=lambda x, is_shared: x.clone(),
    fake=lambda x, is_shared: x.clone(),
    lowering=_lower,
    tags=(torch.Tag.pointwise,),
)


def round_operands(conditions: list[fx.Node]) -> None:
    """Rounds what ``conditions`` depend on. It runs after stock's patterns, since a rounding would break them."""
    for node in ancestors(conditions):
        if packet_of(node) in _COMPARISONS:
            _compare_in_common_type(node)
    already_rounded = (round_as_stored, nan_unless_finite)
    near = ancestors(conditions, through=is_fusible)
    for node in ancestors(conditions):
        if dtype_of(node) not in FLOAT_DTYPES or not is_computation(node) or node.target in already_rounded:
            continue
        is_shared = node in near and _paths(node, near) > 1
        if is_shared or (dtype_of(node) in HALF_DTYPES and not is_exact(node)):
            pass_through(node, round_as_stored, is_shared)


def hide_casts(joint: fx.Graph) -> None:
    """Renames each cast to a narrower type that an assert depends on, so that stock does not merge it with the next."""
    asserts = joint.find_nodes(op="call_function", target=aten._assert_async.msg)
    node: Any
    for node in ancestors(asserts):
        is_narrowing = (
            node.target is CAST and node.args[1] in FLOAT_DTYPES[:3] and dtype_of(node.args[0]) != node.args[1]
        )
        if is_narrowing and any(user.target is CAST for user in node.users):
            node.target, node.args, node.kwargs = aten._to_copy.default, node.args[:1], {"dtype": node.args[1]}
            node.meta[_HIDDEN] = True


def restore_casts(joint: fx.Graph) -> None:
    for node in joint.nodes:
        if node.meta.pop(_HIDDEN, False) and node.target is aten._to_copy.default:
            node.target, node.args, node.kwargs = CAST, (*node.args, node.kwargs["dtype"]), {}


def _paths(node: fx.Node, among: dict[fx.Node, None]) -> int:
    return sum(reader in among for reader in readers(node))


def _compare_in_common_type(node: Any) -> None:
    """Rounds a number, an integer tensor or a scalar to the half type that it is compared with, as eager does."""
    values = fx.map_arg(node.args, lambda each: each.meta["val"])
    if not all(isinstance(each, (Tensor, int, float)) for each in values):
        return
    if (common := torch.result_type(*values)) in HALF_DTYPES:
        node.args = tuple(_converted(each, common, node) for each in node.args)


def _converted(operand: Any, dtype: torch.dtype, user: fx.Node) -> Any:
    if isinstance(operand, fx.Node):
        return operand if dtype_of(operand) in (dtype, None) else call_beside(user, CAST, operand, dtype)
    with unset_fake_temporarily():
        return torch.tensor(operand, dtype=torch.float64, device="cpu").to(dtype).item()
