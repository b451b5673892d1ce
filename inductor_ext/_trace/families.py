"""Tells which family of ours would take a traced op, from its name, its shapes and the ops around it."""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# These also match Inductor's kernels, which are named after their ops, and the kernels of ATen. The first match counts.
_PATTERNS = {
    "attention": r"attention_math|triton_tem_(?!\w*flex)\w*attention",
    "loss": "(?<!binary_)cross_entropy|nll_loss",
    "softmax": "softmax|SoftMax",
    "pool": r"(avg|max|average)_pool",
    "resize": r"upsample_|fused\w*_(resize|unsafe_index)",
    "depthwise": "depthwise",
    "assert": "_assert_async",
}
_NAMES_ITS_OPS = re.compile(r"aten::|inductor_ext::|triton_|cpp_fused|void |at::")
_BATCHED_PRODUCTS = ("aten::bmm", "aten::baddbmm")
_NEVER_INSIDE_ATTENTION = re.compile(r"aten::(mm$|addmm$|convolution|native_\w+_norm)|.*log_softmax")


def family_of_call(name: str, recorded: Mapping[str, Any]) -> str | None:
    """Returns the family that would take a call. A convolution is ours only if its shapes show it to be depthwise."""
    shapes: Any = recorded.get("Input Dims") or ()
    if name in ("aten::convolution", "aten::convolution_backward") and len(shapes) > 2:
        x, weight = shapes[1:3] if name.endswith("backward") else shapes[:2]
        is_transposed = "True" in (recorded.get("Concrete Inputs") or ())
        if len(x) == len(weight) > 2 and weight[1] == 1 < x[1] and not is_transposed:
            return "conv1d" if len(x) == 3 else "depthwise"
    return family_of_name(name)


@functools.lru_cache(maxsize=4096)
def family_of_name(name: str) -> str | None:
    if not _NAMES_ITS_OPS.match(name) or "fractional" in name:
        return None
    return next((family for family, pattern in _PATTERNS.items() if re.search(pattern, name)), None)


def written_out_attention(calls: Iterable[tuple[int, int, str]]) -> Iterator[tuple[int, int]]:
    """Yields the start and the end of each span in which a softmax lies between batched matrix products.

    ``calls`` holds the start, end and name of each call of one thread, in order. A trace has no dataflow, so this goes
    by the order alone. The backward has two products on each side.
    """
    starts: list[int] = []  # These belong to the last two products, which may come before a softmax.
    span_start, products_to_come = 0, 0
    span_end = None  # It is set once a product has followed the softmax.
    for start, end, name in _landmarks(calls):
        is_product = name in _BATCHED_PRODUCTS
        if is_product and products_to_come:
            span_end, products_to_come = end, products_to_come - 1
        elif is_product:
            starts = [*starts[-1:], start]
        if span_end is not None and not (is_product and products_to_come):
            yield span_start, span_end
            span_end, products_to_come = None, 0
        if _NEVER_INSIDE_ATTENTION.match(name):
            starts, products_to_come = [], 0
        elif not is_product and starts:  # This call is a softmax.
            products_to_come = len(starts) if "backward" in name else 1
            span_start, starts = starts[-products_to_come], []
    if span_end is not None:
        yield span_start, span_end


def _landmarks(calls: Iterable[tuple[int, int, str]]) -> Iterator[tuple[int, int, str]]:
    """Yields the batched products, the softmaxes, and the calls that cannot be part of an attention.

    Of nested calls, such as ``aten::softmax`` around ``aten::_softmax``, it yields only the outermost.
    """
    covered_until = -math.inf
    for start, end, name in calls:
        is_landmark = (
            name in _BATCHED_PRODUCTS or family_of_name(name) == "softmax" or _NEVER_INSIDE_ATTENTION.match(name)
        )
        if is_landmark and start >= covered_until:
            covered_until = end
            yield start, end, name
