"""Chooses the blocks of an attention kernel, and how many programs share a walk. The limits were fitted on an H100."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sympy

from inductor_ext.codegen.common.arithmetic import ceil_pow2, floor_pow2, hint
from inductor_ext.codegen.common.attention import Kind
from inductor_ext.codegen.common.formula import Dim

SMALLEST_BLOCK, LARGEST_BLOCK = 16, 128  # Matrix units take no smaller tile.
WIDEST_SUMS = 256  # A program has registers for this many sums for each held lane.
_FULL_TILE = 64  # With fewer rows than this, a product cannot use an H100's fastest instructions.
_NARROW_HEAD = 32  # With so few features the exponentials take the time, and short steps hide their latency best.
_MOST_RESIDENT = 4  # The registers of a multiprocessor hold no more programs than this.
_SPARE_BYTES = 12 << 10  # Triton takes some shared memory of its own, for reductions and for vectors.
_FEWEST_STEPS = 4  # Each part of a walk has at least this many steps.
_MOST_PARTS, _MOST_PARTS_OF_SUM = 32, 256  # The partial results of a sum are small, so it can afford more of them.
_SCANNED_TILE = 2048  # The kernel that scans masks takes this many elements in each step.


class Blocks(NamedTuple):
    held: int
    walked: int
    stages: int  # The loads of this many steps are under way at once.


class SharedBytes(NamedTuple):
    """The shared memory that a kernel's loads take."""

    held: int  # Each held lane takes this much, once.
    held_in_steps: int  # The other figures hold for each stage: this one for each held lane,
    walked: int  # this one for each walked lane,
    element: int  # and this one for each element of a tile of the score space.
    cut: int  # Each walked lane takes this much, once, for matrices that the kernel itself cuts into pieces.

    def of(self, blocks: Blocks) -> int:
        held, walked, stages = blocks
        step = held * self.held_in_steps + walked * self.walked + held * walked * self.element
        return held * self.held + walked * self.cut + stages * step


@dataclass(frozen=True)
class AttentionShape:
    kind: Kind
    batch: int  # This many programs work on each held block.
    groups: int  # This many rows of queries share their keys.
    held: int  # This is the length of the dimension of which a program holds one block.
    walked: int
    repeats: int  # A program walks this many times.
    is_summed: tuple[bool, bool]  # For the held and the walked dimension, whether one program takes all its blocks.
    may_grow: bool  # It is true if the walked length is symbolic.
    may_split: bool
    is_uneven: bool  # It is true if masks make some walks shorter than others.
    head: int  # This is the largest number of features of any matrix.
    shared: SharedBytes
    multiprocessors: int
    shared_memory_bytes: int


@dataclass(frozen=True)
class AttentionPlan:
    held: int  # A program holds this many queries, or this many keys if it walks along the queries.
    walked: int  # It takes this many of the others in each step.
    warps: int
    stages: int
    parts: int = 1  # This many programs share each walk.
    packs_groups: bool = False  # Whether one block holds the queries of several heads that share their keys.


def feature_chunks(size: int) -> list[int]:
    """Returns the widths of the one or two tiles that cover a head. A head of 80 takes 64 and 16, and not 128."""
    first = max(floor_pow2(size), SMALLEST_BLOCK)
    second = max(ceil_pow2(size - first), SMALLEST_BLOCK) if size > first else 0
    return [first + second] if second in (0, first) else [first, second]


def summed_lanes(axes: Dim, kept: Collection[int], sizes: Sequence[sympy.Expr]) -> Dim:
    """Returns those of the queries' or keys' ``axes`` that the lanes of a sum span: all kept ones, or all others."""
    staying, summed = (tuple(axis for axis in axes if (axis in kept) == keeps) for keeps in (True, False))
    lengths = [math.prod(hint(sizes[axis]) for axis in each) for each in (staying, summed)]
    return staying if lengths[0] >= min(lengths[1], 2 * SMALLEST_BLOCK) else summed


def plan_attention(shape: AttentionShape) -> AttentionPlan:
    lengths, queries = [shape.held, shape.walked], int(shape.kind is Kind.OVER_QUERIES)
    packs_groups = shape.groups > 1 and lengths[queries] < _FULL_TILE
    lengths[queries] *= shape.groups if packs_groups else 1
    held, walked = (max(ceil_pow2(length), SMALLEST_BLOCK) for length in lengths)
    blocks = _blocks(shape, held, LARGEST_BLOCK if shape.may_grow else walked)
    warps = 8 if blocks.held > _FULL_TILE and blocks != _two_narrow_tiles(shape) else 4  # Four warps take one tile.
    counts = [-(-length // block) for length, block in zip(lengths, blocks)]
    counts[queries] *= 1 if packs_groups else shape.groups
    parts = _parts(shape, blocks, counts) if shape.may_split else 1
    return AttentionPlan(blocks.held, blocks.walked, warps, blocks.stages, parts, packs_groups)


def plan_mask_scan(rows: int, length: int, multiprocessors: int) -> AttentionPlan:
    held = min(floor_pow2(rows // multiprocessors) * 2, 32 if length > 1 else 256)
    return AttentionPlan(held, min(ceil_pow2(length), _SCANNED_TILE // held), 4, 1)


def _blocks(shape: AttentionShape, most_held: int, most_walked: int) -> Blocks:
    """Prefers small blocks if two programs then fit on a multiprocessor, so that one computes while the other waits.

    Otherwise a program has the multiprocessor to itself, and takes the largest blocks that fit.
    """

    def clipped(blocks: Blocks) -> Blocks:
        return Blocks(min(blocks.held, most_held), min(blocks.walked, most_walked), blocks.stages)

    choices = [(clipped(each), shape.shared_memory_bytes // 2) for each in _small_blocks(shape, most_walked)]
    choices += [(clipped(each), shape.shared_memory_bytes - _SPARE_BYTES) for each in _large_blocks()]
    return next((blocks for blocks, room in choices if shape.shared.of(blocks) <= room), choices[-1][0])


def _small_blocks(shape: AttentionShape, most_walked: int) -> list[Blocks]:
    if most_walked <= _FULL_TILE:
        return [Blocks(64, 64, 3), Blocks(64, 64, 2)]
    if shape.head <= _NARROW_HEAD:
        return [_two_narrow_tiles(shape) or Blocks(64, 32, 3), Blocks(64, 32, 2)]
    if shape.kind is Kind.FORWARD:
        return [Blocks(64, 64, 3)]
    if shape.kind is Kind.OVER_KEYS:
        return [Blocks(64, 32, 3)]
    if shape.kind is Kind.OVER_QUERIES and shape.head <= _FULL_TILE and shape.shared.element:
        return [Blocks(64, 32, 3)]  # With a tile of a bias too, longer steps would spill registers.
    return [Blocks(64, 64, 3), Blocks(64, 64, 2)]


def _two_narrow_tiles(shape: AttentionShape) -> Blocks | None:
    """Only the forward kernel of a narrow head has the registers to give two tiles to the same four warps."""
    return Blocks(128, 32, 3) if shape.kind is Kind.FORWARD and shape.head <= _NARROW_HEAD else None


def _large_blocks() -> Iterator[Blocks]:
    for held in (128, 64, 32, 16):
        yield from (Blocks(held, walked, stages) for walked in (64, 32) for stages in (3, 2))
        if held <= _FULL_TILE:
            yield from (Blocks(held, 16, stages) for stages in (2, 1))


def _parts(shape: AttentionShape, blocks: Blocks, counts: Sequence[int]) -> int:
    """Splits the walks until the programs fill the GPU. Uneven walks need more programs, to keep it full to the end."""
    programs = shape.batch * math.prod(count for count, is_summed in zip(counts, shape.is_summed) if not is_summed)
    steps = shape.repeats * math.prod(count for count, is_summed in zip(counts, shape.is_summed) if is_summed)
    # Partial results cost a pass over memory. Once each multiprocessor has work, that pays only for few and long walks.
    has_long_walks = (
        shape.kind is Kind.SUM or shape.held < _FULL_TILE or (shape.kind is Kind.OVER_QUERIES and shape.is_uneven)
    )
    if programs >= shape.multiprocessors and not has_long_walks:
        return 1
    resident = min(max(shape.shared_memory_bytes // max(shape.shared.of(blocks), 1), 1), _MOST_RESIDENT)
    wanted = (resident + shape.is_uneven) * shape.multiprocessors // programs
    # A cache of keys grows while a model decodes, so the present number of steps sets no limit there.
    is_decoding = shape.may_grow and shape.held < SMALLEST_BLOCK
    most = _MOST_PARTS_OF_SUM if shape.kind is Kind.SUM else _MOST_PARTS
    return max(min(wanted, most, most if is_decoding else steps // _FEWEST_STEPS), 1)
