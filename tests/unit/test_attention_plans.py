"""The planner of the attention kernels."""

import dataclasses
import itertools

import pytest

from inductor_ext.codegen.common.attention import Kind
from inductor_ext.codegen.triton.attention.plan import (
    AttentionShape,
    Blocks,
    SharedBytes,
    feature_chunks,
    plan_attention,
)

PREFILL = AttentionShape(
    kind=Kind.FORWARD,
    batch=128,
    groups=1,
    held=2048,
    walked=2048,
    repeats=1,
    is_summed=(False, True),
    may_grow=False,
    may_split=True,
    is_uneven=False,
    head=128,
    shared=SharedBytes(256, 0, 512, 0, 0),
    multiprocessors=132,
    shared_memory_bytes=227 << 10,
)


def planned(**changes):
    return plan_attention(dataclasses.replace(PREFILL, **changes))


@pytest.mark.parametrize(("size", "chunks"), [(2, [16]), (24, [32]), (40, [32, 16]), (80, [64, 16]), (200, [256])])
def test_two_chunks_cover_a_head(size, chunks):
    assert feature_chunks(size) == chunks


@pytest.mark.parametrize("kilobytes", [64, 99, 163, 227])
def test_the_blocks_fit_the_shared_memory_of_each_gpu(kilobytes):
    for kind, head, element in itertools.product(list(Kind)[:3], (16, 64, 128, 256), (0, 2, 12)):
        shared = SharedBytes(4 * head, 0, 4 * head, element, 0)
        plan = planned(kind=kind, head=head, shared=shared, shared_memory_bytes=kilobytes << 10)
        assert shared.of(Blocks(plan.held, plan.walked, plan.stages)) < kilobytes << 10


def test_walks_are_shared_only_if_the_gpu_would_be_idle():
    assert planned().parts == 1
    assert planned(batch=2, held=64).parts > 1
    assert planned(batch=2, held=64, may_split=False).parts == 1


def test_decoding_packs_grouped_heads_and_plans_for_more_keys():
    plan = planned(batch=8, groups=4, held=1, walked=20, may_grow=True)
    assert (plan.packs_groups, plan.held, plan.walked) == (True, 16, 64)
    assert plan.parts > 1
