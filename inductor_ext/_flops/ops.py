"""Classifies ops by their names and schemas alone, which is all that a profiler trace gives us."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

# These ops touch no element.
_BOOKKEEPING = frozenset(
    """
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided _unsafe_view unsafe_split
    unsafe_split_with_sizes resize_ resize_as_ set_ record_stream is_same_size is_pinned _nnpack_available
    _has_compatible_shallow_copy_type _fused_sdp_choice _use_cudnn_ctc_loss _assert_scalar _assert_tensor_metadata
    """.split()  # noqa: SIM905
)
# These ops only make, pick, cast or move elements.
_MOVES = frozenset(
    """
    _to_copy copy clone cat stack _local_scalar_dense lift_fresh_copy _pin_memory fill zero zeros zeros_like new_zeros
    ones ones_like new_ones full full_like new_full scalar_tensor arange eye index index_select gather embedding take
    masked_fill masked_select where tril triu flip roll repeat constant_pad_nd reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d pixel_shuffle pixel_unshuffle im2col
    slice_scatter select_scatter slice_backward select_backward index_copy index_fill _unsafe_index to_mkldnn _to_dense
    mkldnn_reorder_conv2d_weight mkldnn_reorder_conv3d_weight _assert_async
    """.split()  # noqa: SIM905
)


@functools.lru_cache(maxsize=4096)
def overloads(name: str) -> tuple[OpOverload, ...]:
    """Returns the overloads of ``namespace::op`` that have a kernel, those with the fewest arguments first."""
    namespace, _, op = name.partition("::")
    if not (namespace.isidentifier() and op.isidentifier() and torch._C._jit_get_schemas_for_operator(name)):
        return ()
    packet = getattr(getattr(torch.ops, namespace), op)
    found = [getattr(packet, each) for each in packet.overloads()]
    dispatched = [each for each in found if torch._C._dispatch_has_kernel(each.name())]
    return tuple(sorted(dispatched, key=lambda each: len(each._schema.arguments)))


def by_name(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments under their names in the schema, with its defaults. The overload is found from them."""
    if not overloads(name):
        return {}
    fitting = [each for each in overloads(name) if _takes(each, len(args), kwargs)]
    # A trace lists keyword-only arguments by position too.
    fitting += [each for each in overloads(name) if len(each._schema.arguments) == len(args)]
    parameters = (fitting or overloads(name))[0]._schema.arguments
    defaults = {each.name: each.default_value for each in parameters if each.has_default_value()}
    return {**defaults, **{each.name: value for each, value in zip(parameters, args)}, **kwargs}


def _takes(op: OpOverload, count: int, keywords: Collection[str]) -> bool:
    parameters = op._schema.arguments
    required = {each.name for each in parameters[count:] if not each.has_default_value()}
    has_room = count <= sum(not each.kwarg_only for each in parameters)
    return has_room and required <= set(keywords) <= {each.name for each in parameters}


@functools.lru_cache(maxsize=4096)
def is_bookkeeping(name: str) -> bool:
    namespace, _, op = name.partition("::")
    if namespace in ("prim", "profiler") or (namespace == "aten" and op in _BOOKKEEPING):
        return True
    return any(each.is_view for each in overloads(name)) or has_tag(name, torch.Tag.inplace_view)


def computes(name: str) -> bool:
    """Whether the op does arithmetic. We assume that it does, unless it is known not to."""
    return not is_bookkeeping(name) and name.removeprefix("aten::").removesuffix("_") not in _MOVES


@functools.lru_cache(maxsize=4096)
def only_calls_others(name: str) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(overloads(name)) and has_kernel(overloads(name)[0].name(), "CompositeImplicitAutograd")


@functools.lru_cache(maxsize=4096)
def has_tag(name: str, tag: torch.Tag) -> bool:
    return any(tag in each.tags for each in overloads(name))
