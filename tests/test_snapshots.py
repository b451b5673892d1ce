"""What our kernels look like. Update with ``EXPECTTEST_ACCEPT=1``.

Lines that Inductor writes for producers, casts and stores differ between torch versions, so they are left out.
"""

import re

import torch
from expecttest import assert_expected_inline

from tests import sm90
from tests.harness import avg_pool, indexed_max_pool, safe_softmax


def our_lines(run):
    (source,) = sm90.tile_kernels(run.code)
    lines = [line[4:] for line in source[source.index("    # inductor_ext") :].splitlines() if line.strip()]
    kept = "\n".join(
        line for line in lines if "tl.load" in line or not re.match(r" *(tmp\d+|x\w+) =| *tl\.store", line)
    )
    return re.sub(r"tmp\d+", "value", kept)


def test_average_pool(triton):
    assert_expected_inline(our_lines(triton.check(lambda x: avg_pool(x, (4, 4)), torch.randn(8, 8, 13))), """""")


def test_max_pool_with_indices(triton):
    assert_expected_inline(
        our_lines(triton.check(lambda x: indexed_max_pool(x, (4, 2)), torch.randn(3, 8, 10))), """"""
    )


def test_safe_softmax(triton):
    assert_expected_inline(our_lines(triton.check(lambda x: safe_softmax(x, -1), torch.randn(6, 200))), """""")
