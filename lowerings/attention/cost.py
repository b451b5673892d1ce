"""Estimates whether fusing an attention pays, from rates that were fitted on an H100 and an H200.

Fused kernels save the passes over the scores, but their gradients compute the scores again, and they build a float32
product from several bfloat16 ones. With wide heads that extra work outweighs the saving.
"""

import torch

from inductor_ext._core.dtypes import HALF_DTYPES
from inductor_ext.codegen.common.attention import GRADIENT, Kind, Matrix, Precision, Product
from inductor_ext.codegen.triton.attention.plan import WIDEST_SUMS
from inductor_ext.lowerings.attention.masks import masks_in
from inductor_ext.lowerings.attention.precision import allows_tf32
from inductor_ext.lowerings.attention.region import Region
from inductor_ext.lowerings.common.provenance import dtype_of

# All times are picoseconds for each score. A product's time is for 64 features.
_FUSED_PRODUCT, _FUSED_KERNEL = 0.4, 0.2
_HALF_PRODUCT, _TF32_PRODUCT, _FLOAT32_PRODUCT = 0.2, 0.4, 2.3
_PASS_PER_BYTE = 0.7  # Each unfused product comes with passes over the scores, which take this long for each byte.
_SPILLING = 2.5  # The products of a wide head take this many times as long in float32, as their tiles spill.
_VISIBLE = 0.55  # A mask that differs between queries is taken to be causal, and leaves this share of the blocks.
_MARGIN = 1.05

# With fewer scores the launches take the time, and with fewer queries the keys do. Fusing always saves both.
_FEWEST_SCORES, _FEWEST_QUERIES = 1 << 22, 64
_MOST_SCORES = 1 << 30  # More scores than this are fused at any price, since they would take gigabytes.


def fusing_loses(region: Region) -> bool:
    scores = region.axes.typical(region.rows + region.keys)
    is_in_doubt = _FEWEST_SCORES <= scores <= _MOST_SCORES and region.axes.typical(region.queries) >= _FEWEST_QUERIES
    return is_in_doubt and _fused_time(region) * _MARGIN > _unfused_time(region)


def _fused_time(region: Region) -> float:
    def of_product(first: int, matrix: Matrix, precision: Precision) -> float:
        """``first`` counts the pieces of the operand that is not ``matrix``."""
        width, second = region.axes.sizes[matrix.feature], precision.pieces_of(matrix.dtype)
        count = sum(min(second, precision.pieces - rank) for rank in range(first))
        spills = width > WIDEST_SUMS // 2 and second > 2
        return count * width / 64 * _FUSED_PRODUCT * (_SPILLING if spills else 1)

    def of_scores(product: Product | None) -> float:
        if not product:
            return 0
        return of_product(product.precision.pieces_of(product.of_rows.dtype), product.of_keys, product.precision)

    masks, total = masks_in(region), 0.0
    visible = _VISIBLE if masks and not masks.hides.axes.isdisjoint(region.queries) else 1
    for _, kind, result in region.exits:
        needs_gradients = GRADIENT in result.term.givens
        time = _FUSED_KERNEL + of_scores(region.scores) + needs_gradients * of_scores(region.gradients)
        if result.matrix and result.precision:
            # The values' gradient shares the scores of the keys' gradient, if one program can hold the sums of both.
            is_narrow = region.axes.sizes[result.matrix.feature] <= WIDEST_SUMS // 2
            is_shared = kind is Kind.OVER_QUERIES and is_narrow and not needs_gradients
            total += (
                time * (not is_shared) + of_product(result.precision.pieces, result.matrix, result.precision)
            ) * visible
        elif kind is Kind.SUM:
            total += time
    return total + region.needs_exact_delta * (_FUSED_KERNEL + of_scores(region.scores) + of_scores(region.gradients))


def _unfused_time(region: Region) -> float:
    dtype = dtype_of(region.candidate.product) or torch.float32
    rate = _HALF_PRODUCT if dtype in HALF_DTYPES else _TF32_PRODUCT if allows_tf32() else _FLOAT32_PRODUCT
    matrices = [each.of_keys for each in (region.scores, region.gradients) if each]
    matrices += [each.result.matrix for each in region.exits if each.result.matrix]
    return sum(region.axes.sizes[each.feature] / 64 * rate + dtype.itemsize * _PASS_PER_BYTE for each in matrices)
