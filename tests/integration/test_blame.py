"""A fault of ours names the op, the user's line, and the word that gets round it."""

import pytest
import torch
import torch.nn.functional as F

from inductor_ext._compile import fusion
from inductor_ext.codegen.triton.rows.kernels import WholeRows
from inductor_ext.lowerings.conv import routes as conv_routes
from inductor_ext.lowerings.pool import routes as pool_routes
from tests.support.harness import conv_operands, safe_softmax


def model(x, weight):
    x = F.conv1d(x, weight, groups=2)
    x = torch.nn.functional.adaptive_avg_pool1d(x, 7)
    return safe_softmax(x, -1) + 1


@pytest.mark.parametrize(
    ("owner", "name", "op", "line", "word"),
    [
        (conv_routes.ROUTES, "reason", "aten.convolution", 1, "conv1d"),
        (pool_routes.ROUTES, "lower", "inductor_ext.adaptive_avg_pool", 2, "pool"),
        (WholeRows, "write", "inductor_ext.safe_softmax", 3, "softmax"),
        (fusion, "_builds_quickly", "inductor_ext.safe_softmax", 3, "softmax"),
    ],
    ids=["decomposition", "lowering", "kernel", "scheduling"],
)
def test_a_fault_in_each_stage(triton, monkeypatch, owner, name, op, line, word):
    def broken(*args, **kwargs):
        raise KeyError("a planted fault")

    monkeypatch.setattr(owner, name, broken)
    args = conv_operands((2, 2, 40), (2, 1, 1))[:2]  # These are exact even where the library rounds to TF32.
    with pytest.raises(Exception, match="a planted fault") as caught:
        triton.run(model, *args)
    place = f"{__file__}:{model.__code__.co_firstlineno + line}"
    assert f"{op} at {place}, which INDUCTOR_EXT_DISABLE={word} leaves to stock" in str(caught.value)
    monkeypatch.setenv("INDUCTOR_EXT_DISABLE", word)
    triton.check(model, *args)
