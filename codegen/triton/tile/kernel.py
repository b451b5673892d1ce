"""Writes a Triton kernel line by line, and has Inductor generate the fused code at each read and each store."""

import abc
import collections
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.codegen.common import CSEVariable
from torch._inductor.codegen.simd import constant_repr
from torch._inductor.codegen.triton import IndexingOptions, TritonScheduling
from torch._inductor.loop_body import LoopBody
from torch._inductor.scheduler import SchedulerNode
from torch._inductor.select_algorithm import PartialRender, TritonTemplateKernel
from torch._inductor.utils import IndentedBuffer, Placeholder, sympy_dot, sympy_product, triton_type
from torch._inductor.virtualized import OpsValue, V, ops
from torch.utils._ordered_set import OrderedSet
from torch.utils._sympy.symbol import SymT, free_symbol_is_type
from torch.utils._sympy.value_ranges import ValueRanges

from inductor_ext._core.compat.versions import SeesSchedule
from inductor_ext._core.dtypes import compute_dtype
from inductor_ext._core.settings import wants_determinism
from inductor_ext.codegen.common.arithmetic import is_multiple, regroup
from inductor_ext.codegen.common.target import TritonTarget
from inductor_ext.codegen.triton.tile.in_place import overwrite_dead_input
from inductor_ext.codegen.triton.tile.loads import OVERHANG, Padding, is_size, load_can_pad, loop_body_of, split_offset
from inductor_ext.codegen.triton.tile.operations import ApproximateOperations, ShorterOperations

Masks = Mapping[sympy.Symbol, str | None]

# Inductor tracks a shape for each value, in terms of its own tiling. This one broadcasts with all of them.
_ANY_SHAPE = ("1",)
_METADATA = ("triton_meta=", "inductor_meta=")


class TileProgram(abc.ABC):
    """Describes one tile kernel: its body, its grid and its sources, which are the expressions that it reads."""

    name: str
    warps: int
    stages = 1
    sources: Sequence[ir.Pointwise]
    plan: Any = None  # The log of decisions shows the launch plan, if there is one.
    stores = 1  # The body holds about this many stores, and each repeats the code of all fused consumers.
    stores_twice = False  # It is true if the kernel may store an element again, with another value.
    # It is true if no element of a source is read after the output at its position is stored.
    may_overwrite_input = False
    may_tune_warps = True  # It is false if the tiles suit only the planned number of warps.
    # It is true if a consumer that transposes is faster in a kernel of its own, which takes square tiles.
    rejects_transposes = False
    is_bound_by_arithmetic = False  # If it is true, casts and maxima are written with the fewest instructions.
    # If this flag and the one above are both true, ``exp`` and ``tanh`` give up a few bits to save instructions.
    may_approximate = False
    helpers = ""  # This is the source of the Triton functions that the body calls.

    @property
    def device(self) -> torch.device:
        return self.sources[0].get_device_or_error()

    @abc.abstractmethod
    def programs(self) -> sympy.Expr:
        """Returns the size of the grid, which has one dimension."""

    @abc.abstractmethod
    def write(self, k: "TileKernel") -> None:
        """Writes the body, in which the variable ``program`` is the position in the grid."""

    def large_indices(self) -> Sequence[sympy.Expr]:
        """Returns bounds on the index arithmetic, where that may exceed the sizes of the buffers."""
        return [sympy_product(source.get_size()) for source in self.sources]


class TileKernel(SeesSchedule, TritonTemplateKernel):
    def __init__(self, program: TileProgram, outputs: Sequence[ir.Buffer], others: Sequence[ir.Buffer]) -> None:
        self._wide_indices = False
        self._target = TritonTarget(outputs[0].get_device_or_error())
        super().__init__(
            kernel_name=str(Placeholder.KERNEL_NAME),
            input_nodes=(),
            output_node=outputs[0],
            defines="",
            num_stages=program.stages,
            num_warps=self._target.launched_warps(program.warps),
            grid_fn=None,
            meta={},
            call_sizes=(),
        )
        self._program = program
        if program.is_bound_by_arithmetic:
            self.overrides = ApproximateOperations if program.may_approximate else ShorterOperations
        self._outputs = outputs
        self._others = others
        self._names: collections.Counter[str] = collections.Counter()
        self._tiles = {"arange", "zeros"}  # An expression with one of these words is a tensor, and not a scalar.
        self._steps: set[sympy.Symbol] = set()
        self._abbreviations: dict[sympy.Expr, sympy.Symbol] = {}
        self._bodies: dict[int, LoopBody] = {}
        self._masks: Masks = {}
        self._load_options = ""
        self._padding: float | None = None
        # All sections share one buffer, so that lines keep the order and the indentation in which they were written.
        self.body = self.indexing_code = self.loads = self.compute = self.stores = IndentedBuffer(initial_indent=1)

    # A ``TileProgram`` calls the methods from here on.

    def line(self, text: str) -> None:
        self.body.writeline(text)

    def text(self, value: sympy.Expr | int | str) -> str:
        return value if isinstance(value, str) else self.index_to_str(self.prepare_indexing(sympy.sympify(value)))

    def let(self, name: str, value: sympy.Expr | int | str) -> str:
        """Returns a new variable, named after ``name``, that holds ``value`` and is never assigned again."""
        unique, text = self._fresh(name), self.text(value)
        self.line(f"{unique} = {text}")
        if not self._tiles.isdisjoint(re.findall(r"\w+", text)):
            self._tiles.add(unique)
        return unique

    def broadcast(self, value: str, shape: Sequence[int]) -> str:
        """Returns ``value`` as a tile of ``shape``. A value that does not vary over the tile may have a lower rank."""
        return f"tl.broadcast({value}, tl.full({list(shape)}, 0, tl.int8))[0]"

    def condition(self, name: str, text: str) -> str:
        """Works like ``let``, but reuses the variable of an equal test that is still in scope."""
        if (known := self.cse.try_get(text)) is None:
            known = self.create_cse_var(self.let(name, text), ValueRanges.unknown(), torch.bool, _ANY_SHAPE)
            self.cse.put(text, known)
        return str(known)

    def index(self, name: str, value: sympy.Expr | str) -> sympy.Symbol:
        """Works like ``let`` for a tensor of non-negative indices, and returns a symbol for index expressions."""
        assert not name.startswith(("s", "u", "ps", "tmp", "x", "y", "z")), "Inductor reads meaning into this prefix"
        return sympy.Symbol(self.let(name, value), integer=True, nonnegative=True)

    def step(self, name: str, value: str) -> sympy.Symbol:
        """Works like ``index`` for a tile that is the same in all threads, and so is a constant in each register."""
        self._steps.add(symbol := self.index(name, value))
        return symbol

    def opaque(self, name: str, value: sympy.Expr) -> sympy.Symbol:
        """Works like ``index`` for a small value that will be divided, and adds a zero that the compiler cannot see.

        LLVM divides a value that it knows to be small in 16 bits, which takes more instructions. The zero is the
        position on the grid's second axis, so the grid must have one dimension. Its factor keeps what Triton knows of
        the value's alignment. This method can go once LLVM stops narrowing such divisions.
        """
        return self.index(name, f"{self.text(value)} + 16 * tl.program_id(1)")

    def abbreviate(self, terms: sympy.Expr, symbol: sympy.Symbol) -> None:
        """Writes ``symbol`` for the sum ``terms`` in each index that holds it, so that Triton sees its alignment."""
        self._abbreviations[terms] = symbol

    def add_where(self, mask: str | None, total: str, term: str) -> None:
        self.line(f"{total} = tl.where({mask}, {total} + {term}, {total})" if mask else f"{total} += {term}")

    def arange(self, length: int, axis: int, rank: int) -> str:
        subscript = ", ".join(":" if each == axis else "None" for each in range(rank))
        return self._widened(f"tl.arange(0, {length})" + (f"[{subscript}]" if rank > 1 else ""))

    def below(self, name: str, index: sympy.Expr, limit: sympy.Expr, step: int | None) -> str | None:
        """Returns the mask ``index < limit``, or None if blocks of ``step`` are known to end exactly at ``limit``.

        Blocks that overlap have no ``step``, and always get the mask.
        """
        if step and is_multiple(limit, step):
            return None
        return self.let(name, f"{self.text(index)} < {self.text(limit)}")

    @contextlib.contextmanager
    def loop(
        self, start: sympy.Expr | int | str, stop: sympy.Expr | int | str, step: int, is_pipelined: bool = True
    ) -> Iterator[str]:
        counter, bounds = self._fresh("offset"), f"{self.text(start)}, {self.text(stop)}, {step}"
        steps = f"range({bounds})" if is_pipelined else f"tl.range({bounds}, num_stages=1)"
        self.line(f"for {counter} in {steps}:")
        with self.body.indent(), self._scope():
            yield counter

    def read(
        self,
        source: ir.Pointwise,
        index: Sequence[sympy.Expr],
        masks: Masks,
        padding: Padding | None = None,
        eviction: str = "",
    ) -> str:
        """Computes ``source`` at ``index``. Masked lanes touch no memory, and their values are undefined unless padded.

        A load gets only the masks of the variables in its address, so a per-channel scale is not read once for each
        row.
        """
        body = self._body_of(source)
        self._masks = masks
        self._load_options = f", eviction_policy={eviction!r}" if eviction else ""
        if not padding or not padding.inside:
            return str(body(index))
        # The load itself pads its masked lanes if it can. A mask that is still needed after its load holds one of seven
        # predicate registers. With many such masks, ptxas waits for each load before it starts the next.
        self._padding = padding.value if load_can_pad(body, padding.value) else None
        value = body(index)
        is_padded = self._padding is not None and all(each in value.mask_vars for each in padding.inside.split(" & "))
        self._padding = None
        return str(value) if is_padded else self.let("padded", padding.applied(str(value)))

    def register(self, name: str, dtype: torch.dtype = torch.float32) -> OpsValue:
        """Returns the tile in the variable ``name`` as a value on which Inductor's operations can compute."""
        return OpsValue(self.create_cse_var(name, ValueRanges.unknown(), dtype, _ANY_SHAPE))

    def operand(self, source: ir.Pointwise, index: Sequence[sympy.Expr], masks: Masks) -> OpsValue:
        """Works like ``read``, but returns a value on which Inductor's operations can compute."""
        outer = self._masks
        self.mask_operations(masks)
        value = self._body_of(source)(list(index))
        self._masks = outer
        return OpsValue(value)

    def mask_operations(self, masks: Masks) -> None:
        """Says which lanes are in use, so that the operations which follow check no index in the others."""
        self._masks, self._load_options = masks, ""

    def offset(self, index: Sequence[sympy.Expr]) -> sympy.Expr:
        """Returns the offset of ``index`` in the outputs."""
        return sympy_dot(index, self.output_node.get_stride())

    def store_tile(self, offset: sympy.Expr | str, values: Sequence[str], *masks: str | None) -> None:
        """Stores one value in each output, and runs the fused consumers on them."""
        results = self._results(offset, values)
        if mask := all_of(*masks):
            self.line(f"xindex, xmask = tl.broadcast(xindex, {mask})")
        self._masks = {self.range_trees[0].index_sym(): "xmask" if mask else None}
        self._load_options = ""
        for entry in self.range_tree_nodes.values():
            entry.cache_clear()  # These indices were derived from the ``xindex`` of the previous store.
        with self._scope():
            (flat,), _ = self.split_and_set_ranges([[sympy_product(self.output_node.get_size())], []])
            for output, result in zip(self._outputs, results):
                ops.store(output.get_name(), flat, result)
            for node in self.epilogue:
                node.codegen(self.split_and_set_ranges(node.get_ranges()))

    def store_at(self, index: Sequence[sympy.Symbol], order: Sequence[int], value: str, mask: str | None) -> None:
        """Works like ``store_tile``, but gives the consumers ``index``, whose dimensions lie in ``order`` in memory.

        They then need no division to find their place, and a thread computes each value of a channel only once. The
        index must be valid even where ``mask`` is false, because their loads are not masked.
        """
        offset, size = self.offset(index), self.output_node.get_size()
        (result,) = self._results(offset, [value])
        self.mask_operations({self.range_trees[0].index_sym(): mask})
        with self._scope():
            ops.store(self.output_node.get_name(), offset, result)
            for node in self.epilogue:
                places = regroup([index[dim] for dim in order], [size[dim] for dim in order], node.get_ranges()[0])
                node.codegen([[each if each in index else self.index("place", each) for each in places], []])

    def store_other(self, number: int, index: Sequence[sympy.Expr], value: str, *masks: str | None) -> None:
        """Stores a tile in one of the outputs that have shapes of their own, and with which no consumer fuses."""
        output = self._others[number]
        if output.get_name() in V.graph.removed_buffers:  # Nothing reads it.
            return
        offset = self.text(sympy_dot(index, output.get_stride()))
        address = f"{self.args.output(output.get_name())} + ({offset} + tl.zeros({value}.shape, {self.index_dtype}))"
        self.line(f"tl.store({address}, {value}, {all_of(*masks)})")

    # Inductor calls the methods from here on.

    def scheduled(self, node: SchedulerNode, epilogue: Sequence[SchedulerNode]) -> None:
        self.epilogue = epilogue
        if self._program.may_overwrite_input:
            with V.set_kernel_handler(self):
                overwrite_dead_input(node, epilogue, self._program.sources)

    def render_program(self) -> PartialRender:
        self._wide_indices = not self._fits_int32()
        self.line(f"# inductor_ext: {self._program.name}")
        self.line(f"program = {self._widened('tl.program_id(0)')}")
        if self._program.programs().is_number:
            # With this bound no index can overflow, and each division by a constant takes half the instructions. A
            # tight bound would let LLVM narrow the divisions, as ``opaque`` explains.
            self.line(f"tl.assume(program < {max(self._program.programs(), 1 << 17)})")
        self._program.write(self)
        # The text is taken last, once the scheduler has dropped the stores that nothing outside reads.
        body = self._register_hook("<TILE_BODY>", self.body.getvalue)
        return PartialRender(f"{self.def_kernel()}{body}\n{self._program.helpers}", self.render_hooks)

    def jit_lines(self) -> str:
        """Returns the decorators. Under max-autotune, they make the first launch time several numbers of warps."""
        stock = super().jit_lines()
        is_tuned = config.max_autotune or config.max_autotune_pointwise
        mutates = any(each.get_mutations() for node in self.epilogue for each in node.get_outputs())
        if not (is_tuned and self._program.may_tune_warps) or wants_determinism() or mutates:
            return stock
        choices = dict.fromkeys(map(self._target.launched_warps, _warp_choices(self._program.warps)))
        configs = [{"num_warps": warps, "num_stages": self.num_stages} for warps in choices]
        metadata = [line for line in map(str.strip, stock.splitlines()) if line.startswith(_METADATA)]
        overwritten = [each.name for each in self.args.python_argdefs()[0] if each.name.startswith("in_out_ptr")]
        # The autotuner gives each trial a copy of the arguments that are listed as mutated.
        metadata[1] = metadata[1].replace("{", f"{{'mutated_arg_names': {overwritten}, ", 1)
        arguments = "".join(f"    {each}\n" for each in (f"configs={configs},", "filename=__file__,", *metadata))
        return f"@triton_heuristics.user_autotune(\n{arguments})\n@triton.jit"

    def get_index_dtype_as_torch_dtype(self) -> torch.dtype:
        return torch.int64 if self._wide_indices else torch.int32

    def additional_call_args_and_types(self) -> tuple[Any, Any]:
        grid = (self._program.programs(), 1, 1)
        return grid, [type(extent) for extent in grid]

    def prepare_indexing(self, index: sympy.Expr) -> sympy.Expr:
        """Moves to the host each term that depends on sizes alone and costs more than a multiplication."""
        for terms, symbol in self._abbreviations.items():
            if set(sympy.Add.make_args(terms)) <= set(sympy.Add.make_args(index)):
                index = index - terms + symbol
        index = super().prepare_indexing(index)
        on_host = {
            term: V.graph.sizevars.lookup_precomputed_size(term)
            for term in sorted(index.atoms(sympy.Function, sympy.Max, sympy.Min), key=str)
            if term.is_integer and is_size(term)
        }
        return index.xreplace(on_host)

    def indexing(self, index: sympy.Expr, *, dense_indexing: bool = False, **unused: Any) -> IndexingOptions:
        index = self.prepare_indexing(index)
        text = self.index_to_str(index)
        masks: OrderedSet[Any] = OrderedSet()
        for symbol in sorted(index.free_symbols, key=str):
            is_of_output = symbol in self.range_tree_nodes
            if mask := self._masks.get(self.range_trees[0].index_sym() if is_of_output else symbol):
                masks.update(mask.split(" & "))
        # An index that was computed from data is undefined in every lane that some mask turns off, so it needs them
        # all.
        if dense_indexing or free_symbol_is_type(index, SymT.TMP):
            masks.update(term for mask in self._masks.values() if mask for term in mask.split(" & "))
        if self._load_mask is not None:
            masks.add(self._load_mask)
        if not any(map(self._is_tile, index.free_symbols)):  # A load from a scalar address cannot take a mask of lanes.
            text = f"{text} + tl.zeros({'xindex.shape' if dense_indexing else '[1]'}, {self.index_dtype})"
        return IndexingOptions(text, masks, "[1]", False, index, expand_shape=_ANY_SHAPE)

    def load(self, name: str, index: sympy.Expr) -> CSEVariable:
        if V.graph.is_unspec_arg(name) or (not index.free_symbols and self._load_mask is None):
            return super().load(name, index)
        varying, shared = split_offset(self.prepare_indexing(index), self._steps)
        indexing = self.indexing(varying)
        offsets = [indexing.index_str, *(self.index_to_str(each) for each in shared)]
        address = self.args.input(name) + "".join(f" + ({each})" for each in offsets)
        padding = (self._load_other or 0.0) if indexing.has_tmpmask() else self._padding
        other = f", other={constant_repr(padding)}" if padding is not None and indexing.has_mask() else ""
        stored = V.graph.get_dtype(name)
        dtype = compute_dtype(stored)
        line = f"tl.load({address}, {indexing.mask_str}{other}{self._load_options})"
        if stored == torch.bfloat16 and dtype == torch.float32 and self._program.is_bound_by_arithmetic:
            # ptxas spends two instructions on the upper half of a register for a cast, and one for this shift.
            line = f"({line}.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)"
        elif not dtype == stored != torch.bool:
            line += f".to({triton_type(dtype)})"
        value = self.cse.generate(self.body, line, dtype=dtype, shape=_ANY_SHAPE)
        value.mask_vars = indexing.mask_vars
        return value

    def _results(self, offset: sympy.Expr | str, values: Sequence[str]) -> Sequence[CSEVariable]:
        """Returns ``values`` in the types in which consumers compute, and defines ``xindex`` as their offsets."""
        results = [
            self.cse.generate(self.body, f"({value}).to({triton_type(dtype)})", dtype=dtype, shape=_ANY_SHAPE)
            for value, dtype in zip(values, (compute_dtype(each.get_dtype()) for each in self._outputs), strict=True)
        ]
        self.line(f"xindex = {self.text(offset)} + tl.zeros({results[0]}.shape, {self.index_dtype})")
        return results

    def _body_of(self, source: ir.Pointwise) -> LoopBody:
        if id(source) not in self._bodies:
            self._bodies[id(source)] = loop_body_of(source)
        return self._bodies[id(source)]

    def _is_tile(self, symbol: sympy.Symbol) -> bool:
        return symbol in self.range_tree_nodes or symbol.name in self._tiles

    def _fits_int32(self) -> bool:
        names = OrderedSet(name for source in self._program.sources for name in source.get_read_names())
        for node in self.epilogue:
            names |= node.used_buffer_names()
        buffers = [*self._outputs, *self._others, *map(V.graph.get_buffer, names)]
        return all(
            TritonScheduling.can_use_32bit_indexing(bound + OVERHANG, buffers)
            for bound in (sympy_product(self.output_node.get_size()), *self._program.large_indices())
        )

    def _widened(self, text: str) -> str:
        return f"{text}.to(tl.int64)" if self._wide_indices else text

    def _fresh(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}_{self._names[name]}"

    def _scope(self) -> contextlib.AbstractContextManager[None]:
        """Keeps common subexpressions from being reused outside the block that defines them."""
        return self.swap_buffers(self.body, self.body, self.body)


def _warp_choices(planned: int) -> list[int]:
    return [warps for warps in (planned, planned // 2, planned * 2, planned // 4) if 1 <= warps <= max(planned, 16)]


def all_of(*masks: str | None) -> str | None:
    return " & ".join(dict.fromkeys(term for mask in masks if mask for term in mask.split(" & "))) or None
