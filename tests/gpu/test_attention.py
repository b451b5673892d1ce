"""Attention at sizes that get the launch plans of real models."""

import math
import random

import pytest
import torch

from inductor_ext import aoti_compile_and_package
from inductor_ext._core.decisions import collecting_decisions
from inductor_ext.benchmarks.attention import Attention
from tests.support.attention import bf16, checked, f16, f32, fused, operands

FORMS = ["math", "padded math", "bias", "padded bias", "split bias", "cap", "sinks"]


@pytest.mark.parametrize("seed", range(21))
def test_attention_of_realistic_size(gpu, seed):
    draw, form = random.Random(seed), FORMS[seed % len(FORMS)]
    length = draw.choice([196, 1024] if form == "split bias" else [49, 197, 512, 777, 1024])
    is_causal, group = form in ("math", "cap", "sinks") and draw.random() < 0.7, draw.choice([1, 1, 2, 4])
    queries = draw.choice([length, length, 1, 5]) if form in ("bias", "cap", "sinks") else length
    attention = Attention(form, group, length, is_causal)
    shape = (draw.choice([1, 2, 3]), 4, queries, draw.choice([32, 40, 64, 64, 80, 128, 256]))
    args = attention.inputs(shape, draw.choice([bf16, bf16, f16, f32]), torch.device("cpu"))
    _, (decision,) = checked(gpu, attention.written_out, *args, dynamic=form != "split bias" and draw.random() < 0.25)
    assert decision.choice == "Triton tile kernel" or "would be slower" in decision.reason


@pytest.mark.parametrize(("width", "value_width"), [(2, 3), (24, 8), (80, 80), (192, 128), (256, 256)])
@pytest.mark.parametrize("dtype", [bf16, f32], ids=str)
def test_each_head_size_in_each_type(gpu, width, value_width, dtype):
    q, k, v = operands((2,), 70, 90, width, value_width, dtype)
    bias = torch.randn(70, 90).to(dtype)
    fused(gpu, lambda q, k, v, bias: (q @ k.mT / 4 + bias).softmax(-1) @ v, q / width**0.25, k, v, bias)


SHARED_INDEX, OWN_INDEX = (torch.arange(math.prod(size)).view(size) % 11 for size in [(21, 27), (2, 3, 21, 27)])
# Each entry adds to the scores what it takes from a table on the GPU, with the help of a tensor on the CPU.
WITH_CPU_TENSORS = {
    "shared indices": lambda scores, table: scores + table[SHARED_INDEX],
    "indices of each score": lambda scores, table: scores + table[OWN_INDEX],
    "computed indices": lambda scores, table: scores + table[(torch.arange(21)[:, None] + OWN_INDEX) % 11],
    "one number": lambda scores, table: scores * (OWN_INDEX[0, 0, 0, 3] / 4) + table[SHARED_INDEX],
    "a view of one number": lambda scores, table: scores * OWN_INDEX[0, 0, 0, 1] + table[SHARED_INDEX],
    "moved mask": lambda scores, table: scores.masked_fill((OWN_INDEX > 8).to(table.device), -9) + table[OWN_INDEX],
}


@pytest.mark.parametrize("name", WITH_CPU_TENSORS)
def test_the_score_function_reads_tensors_on_the_cpu(gpu, name):
    def fn(q, k, v, table):
        return WITH_CPU_TENSORS[name](q @ k.mT / 4, table).softmax(-1) @ v

    _, (decision,) = checked(gpu, fn, *operands(), torch.randn(11))
    assert decision.choice == "Triton tile kernel"


def test_a_package_holds_the_attention_kernel(gpu, tmp_path):
    attention = Attention("cap", group=2, is_causal=True)

    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return attention.written_out(q, k, v)

    small, large = (attention.inputs((2, 4, length, 64), f32, torch.device("cuda")) for length in (300, 700))
    program = torch.export.export(Layer(), small, dynamic_shapes=[{2: torch.export.Dim.DYNAMIC}] * 3)
    with collecting_decisions() as decisions:
        package = aoti_compile_and_package(program, package_path=tmp_path / "model.pt2")
    assert [each.choice for each in decisions] == ["Triton tile kernel"]
    torch.testing.assert_close(torch._inductor.aoti_load_package(package)(*large), Layer()(*large))
