"""What it costs to compute an operand inside our kernel, where the operand is an expression and not yet a buffer."""

from collections.abc import Sequence

from torch._inductor import dependencies, ir

from inductor_ext._core.nodes import storage_of
from inductor_ext.codegen.triton.tile.build_cost import ACCESS, BuildCost
from inductor_ext.lowerings.common.layouts import accesses_of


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


def store_if_costly(x: ir.TensorBox, dims: Sequence[int], reads: int, rest: BuildCost = ACCESS) -> None:
    """Gives ``x`` a buffer if a kernel with ``reads`` reads of it, and the other cost ``rest``, would build slowly."""
    if operation_count(x) and not (rest + read_cost(x, dims) * reads).is_affordable:
        x.realize()
