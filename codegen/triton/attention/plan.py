"""Chooses the blocks of an attention kernel, and how many programs share a walk. The limits were fitted on an H100."""

import math
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sympy

from inductor_ext.codegen.common.arithmetic import ceil_pow2, floor_pow2, hint
from inductor_ext.codegen.common.attention import Kind
from inductor_ext.codegen.common.formula import Dim

SMALLEST_BLOCK, LARGEST_BLOCK = 16, 128  # Matrix units take no smaller tile.
WIDEST_SUMS = 256  # A program has registers for this many sums for each held lane.
_PROGRAMS_PER_MULTIPROCESSOR = 3
_FEWEST_STEPS = 4  # Each part of a walk has at least this many steps.
_MOST_PARTS = 32
_SCANNED_TILE = 2048


@dataclass(frozen=True)
class AttentionShape:
    kind: Kind
    batch: int  # This many programs work on each held block.
    groups: int  # This many rows of queries share their keys.
    held: int  # This is the length of the dimension of which a program holds one block.
    walked: int
    repeats: int  # A program walks this many times.
    may_grow: bool  # It is true if the walked length is symbolic.
    may_split: bool
    held_bytes: int  # A held lane takes this much shared memory, for all of its matrices.
    walked_bytes: int
    element_bytes: int  # The formulas load this much for each element of a tile of the score space.
    sums: int  # Each held lane accumulates this many values.
    pieces: int
    multiprocessors: int
    shared_memory_bytes: int
    sums_lanes: tuple[bool, bool] = (False, True)  # For each dimension of a tile, whether a program takes all its blocks.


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
    holds_keys = shape.kind is Kind.OVER_QUERIES
    queries = shape.walked if holds_keys else shape.held
    packs_groups = shape.groups > 1 and queries < 64
    held_length = shape.held * (shape.groups if packs_groups and not holds_keys else 1)
    walked_length = shape.walked * (shape.groups if packs_groups and holds_keys else 1)
    held, walked, warps, stages = _tiles(shape)
    if override := os.environ.get("ATT_" + shape.kind.name):
        held, walked, warps, stages = map(int, override.split(","))
    held = min(held, max(ceil_pow2(held_length), SMALLEST_BLOCK))
    if not shape.may_grow:
        walked = min(walked, max(ceil_pow2(walked_length), SMALLEST_BLOCK))
    warps = warps if override else min(warps, max(held // 16, 4))
    while held * shape.held_bytes + stages * walked * (shape.walked_bytes + held * shape.element_bytes) > shape.shared_memory_bytes - 16384:
        if stages > 2:
            stages -= 1
        elif walked > 32:
            walked //= 2
        elif held > 64:
            held, warps = held // 2, 4
        elif walked > 16:
            walked //= 2
        elif stages > 1:
            stages -= 1
        elif held > 16:
            held //= 2
        else:
            break
    spread = 1 if packs_groups else shape.groups
    blocks = list(zip((-(-held_length // held), -(-walked_length // walked)), shape.sums_lanes))
    programs = shape.batch * math.prod(n for n, is_summed in blocks if not is_summed) * (1 if holds_keys else spread)
    steps = shape.repeats * math.prod(n for n, is_summed in blocks if is_summed) * (spread if holds_keys else 1)
    wanted = int(os.environ.get("ATT_FILL", _PROGRAMS_PER_MULTIPROCESSOR)) * shape.multiprocessors // programs
    most = _MOST_PARTS if shape.kind is not Kind.SUM else 256
    parts = min(wanted, most, most if shape.may_grow and held_length <= SMALLEST_BLOCK else steps // _FEWEST_STEPS)
    return AttentionPlan(held, walked, warps, stages, max(parts, 1) if shape.may_split else 1, packs_groups)


def plan_mask_scan(rows: int, length: int, multiprocessors: int) -> AttentionPlan:
    held = min(floor_pow2(rows // multiprocessors) * 2, 32 if length > 1 else 256)
    return AttentionPlan(held, min(ceil_pow2(length), _SCANNED_TILE // held), 4, 1)


def _tiles(shape: AttentionShape) -> tuple[int, int, int, int]:
    if shape.pieces > 1 and shape.walked_bytes > 512:
        return 128, 64, 8, 3
    if shape.kind is Kind.SUM:
        return 64, 32, 4, 3
    if shape.kind is Kind.OVER_QUERIES:
        return (64, 32, 4, 3) if shape.sums <= 64 else (64, 64, 4, 3) if shape.sums <= 128 else (64, 64, 4, 2)
    if shape.kind is Kind.OVER_KEYS:
        return (64, 32, 4, 4) if shape.sums <= 64 else (64, 32, 4, 3) if shape.sums <= 128 else (128, 64, 8, 3)
    return (128, 32, 4, 3) if shape.sums <= 32 else (64, 64, 4, 3) if shape.sums <= 128 else (128, 64, 8, 3)
