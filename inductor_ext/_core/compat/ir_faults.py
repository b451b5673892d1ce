"""Mends faults in stock's lowerings and scheduler that our graphs run into, whatever the code generator."""

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V
from torch.fx.experimental.sym_node import magic_methods, method_to_operator
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from inductor_ext._core.compat.patches import PatchSet, Place
from inductor_ext._core.dtypes import HALF_DTYPES
from inductor_ext._core.nodes import packet_of, storage_of

IR_MENDS: PatchSet[bool] = PatchSet("mends of Inductor IR")


def _lowerings_of_branches() -> list[Place]:
    control_flow = [op for op in lowering.lowerings if isinstance(op, torch._ops.HigherOrderOperator)]
    return [(lowering.lowerings, op) for op in control_flow if op.name() in ("cond", "switch")]


def _lowerings_of_size_arithmetic() -> list[Place]:
    return [(lowering.lowerings, op) for op in set(map(method_to_operator, magic_methods))]


@IR_MENDS.wraps(
    "torch._inductor.ir.View.create", until="stock freezes a buffer's layout before it reads the strides for a reshape"
)
def reshape_with_fixed_strides(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> ir.IRNode:
    """Makes a buffer keep the strides that it has when it is reshaped.

    Stock works out a reshape's strides from a layout that it has padded but not yet fixed. It may then give the buffer
    other strides, and the reshape reads the wrong elements. A pool, a flatten and a sum show it with torch 2.11.
    """
    view = stock(*args, **kwargs)
    buffer = storage_of(view)
    if (
        isinstance(view, ir.ReinterpretView)
        and isinstance(buffer, ir.Buffer)
        and isinstance(buffer.layout, ir.FlexibleLayout)
    ):
        buffer.freeze_layout_with_exact_strides(buffer.layout.stride)
    return view


@IR_MENDS.wraps(
    "torch._inductor.tiling_utils.get_pw_red_splits", until="stock simplifies the two counts before it compares them"
)
def split_by_value(stock: Callable[..., Any], node: Any, rows: sympy.Expr, *args: Any, **kwargs: Any) -> Any:
    """Lets the tiling of a fused reduction see that a node has one element for each row.

    Stock compares the two counts by their spelling, and fails an assertion if one is ``t*(s + 1)`` and one ``s*t + t``.
    """
    elements = sympy_product(node._body.sizes[0])
    is_same = V.graph.sizevars.simplify(elements) == V.graph.sizevars.simplify(rows)
    return stock(node, elements if is_same else rows, *args, **kwargs)


@IR_MENDS.wraps(
    places=_lowerings_of_branches, until="stock gives a branch's operands the strides that it compiles the branch for"
)
def branch_with_traced_strides(stock: Callable[..., Any], *args: Any) -> Any:
    """Gives each operand of a ``cond`` or a ``switch`` the strides with which its branches were traced.

    Stock compiles the branches for those strides, but passes an operand as it lies. A kernel of ours that writes
    channels last, or a buffer whose strides are padded, then fails the branch's check.
    """
    *selector_and_branches, operands = args
    traced: Any = V.graph.current_node.args[-1]
    laid_out = [
        ir.ExternKernel.require_exact_strides(operand, node.meta["val"].stride(), allow_padding=False)
        if isinstance(operand, ir.TensorBox)
        else operand
        for operand, node in zip(operands, traced, strict=True)
    ]
    return stock(*selector_and_branches, laid_out)


@IR_MENDS.wraps(
    places=_lowerings_of_size_arithmetic, until="stock's lowerings of arithmetic on sizes take Python numbers"
)
def arithmetic_on_sizes(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Takes the traced result of arithmetic on sizes if that result is a plain number.

    Our convolution fixes its number of channels after earlier ops have computed with that size as a symbol. The size
    then reaches stock's lowerings as a Python int, and some of them, such as that of ``%``, take only sympy's numbers.
    """
    node = V.graph.current_node
    traced = node.meta.get("val") if node else None
    return traced if isinstance(traced, int | float) else stock(*args, **kwargs)


@IR_MENDS.wraps(
    "torch._inductor.ir.IndexingConstant.make_loader", until="stock loads a size in the type that it computes in"
)
def size_as_a_factor(stock: Callable[..., Any], size: ir.IndexingConstant) -> Any:
    """Keeps a symbolic size in float32 where it multiplies or divides half-precision values, as eager does.

    Stock's C++, and its Triton in torch 2.14, round the size to the type of the values. In float16 a large size becomes
    infinite, and the gradient of a global average pool over that many elements becomes zero.
    """
    node = V.graph.current_node
    is_factor = node and packet_of(node) in (torch.ops.aten.mul, torch.ops.aten.div)
    if is_factor and size.dtype in HALF_DTYPES:
        size = ir.IndexingConstant(index=size.index, dtype=torch.float32, device=size.device)
    return stock(size)


@IR_MENDS.wraps("torch._inductor.ir.get_stride_order", until="every caller in stock passes the shape environment")
def order_of_symbolic_strides(stock: Callable[..., Any], strides: Sequence[Any], shape_env: Any = None) -> Any:
    """Orders symbolic strides by their example values, where stock would ask sympy which of two is larger.

    Sympy cannot tell, and raises. Stock asks when it makes a view channels last for a conv2d, such as a slice of our
    conv1d's result.
    """
    is_symbolic = any(isinstance(stride, sympy.Expr) and stride.free_symbols for stride in strides)
    return stock(strides, shape_env or (V.graph.sizevars.shape_env if is_symbolic else None))


@IR_MENDS.wraps(
    "torch._inductor.lowering._make_reduction_inner",
    until="stock sees that a symbolic length is zero before it builds the loop",
)
def reduction_of_nothing(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gives a reduction the plain length 0 in place of a symbolic length that guards have fixed at zero.

    Stock builds a loop over such a length, and raises on its empty range. A slice of our conv1d's result can have one.
    """
    parts = stock(*args, **kwargs)
    lengths = map(sympy.sympify, parts["reduction_ranges"])
    return parts | {"reduction_ranges": [sympy.S.Zero if bound_sympy(each).upper == 0 else each for each in lengths]}


@IR_MENDS.wraps(
    "torch._inductor.bounds.ValueRangeAnalysis.add", until="stock's value ranges can add opposite infinities"
)
def range_of_sum(stock: Callable[..., Any], a: Any, b: Any) -> Any:
    """Lets the analysis of value ranges add opposite infinities, on which stock fails an assertion.

    Our rounding subtracts one multiple of a value from another, and that value may be the -inf of a ``masked_fill``.
    """
    a, b = ValueRanges.wrap(a), ValueRanges.wrap(b)
    is_undefined = {sympy.oo, -sympy.oo} in ({a.lower, b.lower}, {a.upper, b.upper})
    return ValueRanges.unknown() if is_undefined else stock(a, b)


@IR_MENDS.wraps(
    "torch._inductor.scheduler.FusedSchedulerNode.reorder_loops_by_dep_pair",
    until="torch 2.11 is no longer supported",
    is_needed=torch.__version__ < "2.13",
)
def loops_of_a_foreach_op(stock: Callable[..., Any], fused: Any, *dependencies: Any) -> bool:
    """Declines to reorder the loops of a foreach op whose members have fused with other nodes.

    Torch 2.11 fails an assertion there. The check of an assert on an operand of the op is such another node.
    """
    return all(isinstance(member, SchedulerNode) for member in fused.snodes) and stock(fused, *dependencies)
