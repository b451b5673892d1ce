"""Prints, as CSV, the memory that attention takes on a CUDA GPU at a usual length and at ten times that length.

Each figure is the peak of one forward and backward, beyond the inputs. It includes the output and the gradients.
"""

import csv
import sys

import torch

from inductor_ext.benchmarks.attention import Attention, with_backward

_LENGTHS, _HEADS, _FEATURES = (2048, 20480), 4, 64
_ROWS = {
    "Math backend, causal": Attention("math", group=2, is_causal=True),
    "Math backend, padded": Attention("padded math"),
    "Soft cap, causal": Attention("cap", group=2, is_causal=True),
}


def peak_bytes(attention: Attention, length: int, backend: str) -> int:
    torch.compiler.reset()
    step = with_backward(torch.compile(attention.written_out, backend=backend, fullgraph=True))
    inputs = attention.inputs((1, _HEADS, length, _FEATURES), torch.bfloat16, torch.device("cuda"))
    inputs += (torch.randn_like(inputs[0]),)
    step(*inputs)  # The first call also tunes kernels, which takes memory of its own.
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(*inputs)
    return torch.cuda.max_memory_allocated() - before


def main() -> None:
    columns = [
        (name, backend, length)
        for name, backend in (("Stock", "inductor"), ("Ours", "inductor_ext"))
        for length in _LENGTHS
    ]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["Peak MB in training", *(f"{name} at {length}" for name, _, length in columns)])
    for title, attention in _ROWS.items():
        writer.writerow(
            [title, *(f"{peak_bytes(attention, length, backend) / 1e6:.1f}" for _, backend, length in columns)]
        )


if __name__ == "__main__":
    main()
