"""What it costs to compute an operand inside our kernel, where the operand is an expression and not yet a buffer."""

from collections.abc import Sequence
from typing import Any

from torch import fx
from torch._inductor import dependencies, ir

from inductor_ext._core.nodes import storage_of
from inductor_ext.codegen.triton.tile.build_cost import ACCESS, BuildCost
from inductor_ext.codegen.triton.tile.loads import loop_body_of
from inductor_ext.lowerings.common.layouts import accesses_of, leaving_layouts_open

# A fused producer runs again for each load of an element. It may add this many operations for each element.
_MOST_REPEATED_OPERATIONS = 64
# A GPU spends about this many instructions on an operation. One that is not listed is a function such as ``erf``.
_INSTRUCTIONS = {
    **dict.fromkeys(("constant", "to_dtype", "neg", "abs", "load", "get_index", "output"), 0),
    **dict.fromkeys(("add", "sub", "mul", "fma", "square", "maximum", "minimum", "relu", "where", "index_expr"), 1),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "logical_and", "logical_or", "logical_not"), 1),
    **dict.fromkeys(("truediv", "reciprocal", "exp", "sqrt", "rsqrt"), 6),
    "sigmoid": 12,
}
_FUNCTION_INSTRUCTIONS = 25


def is_computed(x: ir.IRNode) -> bool:
    """Whether ``x`` is, or is a view of, the result of code that Inductor generates."""
    return isinstance(storage_of(x), (ir.Loops, ir.ComputedBuffer))


def operation_count(x: ir.IRNode) -> int:
    """Returns how many operations each read of ``x`` runs, besides the load itself."""
    source = storage_of(x)
    return source.inner_fn_opcount().num_ops - 1 if isinstance(source, ir.Pointwise) else 0


def operations(x: ir.IRNode) -> set[str]:
    """Returns the names of the operations that each read of ``x`` runs, apart from loads and casts."""
    source = storage_of(x)
    return set(source.inner_fn_opcount().used_ops) - {"load", "to_dtype"} if isinstance(source, ir.Pointwise) else set()


def read_cost(x: ir.IRNode, dims: Sequence[int]) -> BuildCost:
    """Returns the build cost of one read of ``x`` in a kernel that steps along ``dims``.

    A load that does not vary along those dimensions is written only once, and so is not counted.
    """
    if not operation_count(x):
        return ACCESS
    accesses = accesses_of(x.make_loader(), x.get_size())
    walked = [variable for dim in dims for variable in (accesses.range_vars or [])[dim].free_symbols]
    reads = [dep for dep in accesses.reads if isinstance(dep, dependencies.MemoryDep)]
    return ACCESS * sum(dep.is_indirect() or dep.index.has(*walked) for dep in reads) + BuildCost(0, operation_count(x))


def cost_of_each_element(x: ir.IRNode, dims: Sequence[int]) -> BuildCost:
    """Returns how many loads and other instructions each element of ``x`` takes in a thread that steps along ``dims``.

    What does not vary along those dimensions, such as the scale of a batch norm, is computed once and is not counted.
    """
    if not operation_count(x):
        return BuildCost(1)
    with leaving_layouts_open():
        body = loop_body_of(x)
    walked = [*(body.iter_vars[dim] for dim in dims), *body.indirect_vars]
    values: dict[fx.Node, str] = {}  # Nodes that compute the same value get the same name, and count only once.
    names: dict[tuple[Any, str], str] = {}
    varying: dict[str, Any] = {}
    for node in body.get_nodes():
        values[node] = names.setdefault((node.target, str(fx.map_arg(node.args, values.get))), node.name)
        is_walked = node.target == "get_index" and body.indexing_exprs[node.args[0]].has(*walked)
        if is_walked or any(values[each] in varying for each in node.all_input_nodes):
            varying[values[node]] = node.target
    steps = list(varying.values())
    return BuildCost(
        max(steps.count("load"), 1), sum(_INSTRUCTIONS.get(each, _FUNCTION_INSTRUCTIONS) for each in steps)
    )


def store_if_repeated(x: ir.TensorBox, reads: int) -> None:
    """Gives ``x`` a buffer, unless its producer is cheap enough to run ``reads`` times for each element."""
    if operation_count(x) * reads > _MOST_REPEATED_OPERATIONS:
        x.realize()


def store_if_costly(x: ir.TensorBox, dims: Sequence[int], reads: int, rest: BuildCost = ACCESS) -> None:
    """Gives ``x`` a buffer if a kernel with ``reads`` reads of it, and the other cost ``rest``, would build slowly."""
    if operation_count(x) and not (rest + read_cost(x, dims) * reads).is_affordable:
        x.realize()
