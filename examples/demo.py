"""Compiles two architectures that reach our ops, and compares them with eager and stock Inductor.

It times them only on a GPU. On a CPU, their time is in matrix products, and a difference would be noise.
"""

import copy
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel

from inductor_ext._measure.accuracy import Difference, in_float64, relative_error
from inductor_ext._measure.timing import microseconds_per_call


class PyramidPoolingHead(nn.Module):
    """The head of PSPNet: context pooled at four scales joins the features before they are classified."""

    def __init__(self, channels: int, classes: int = 21) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(bins), nn.Conv2d(channels, channels // 4, 1), nn.ReLU())
            for bins in (1, 2, 3, 6)
        )
        self.classify = nn.Conv2d(2 * channels, classes, 1)

    def forward(self, features: Tensor) -> Tensor:
        context = [F.interpolate(level(features), features.shape[2:], mode="bilinear") for level in self.levels]
        return self.classify(torch.cat([features, *context], 1))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor, real: Tensor) -> Tensor:
        q, k, v = self.project(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # A padding token attends to nothing, so its row of scores is all -inf.
        visible = real[:, None, :, None] & real[:, None, None, :]
        with sdpa_kernel(SDPBackend.MATH):
            attended = F.scaled_dot_product_attention(q, k, v, visible)
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


def launches(fn: Callable[..., Any], args: tuple[Tensor, ...], code: list[str]) -> int:
    """Counts the kernels and library calls in generated code, or for eager the ATen ops that are not views."""
    if code:
        call = r"^ +(?:\w+ = )?(?:triton_\w+\.run|cpp_fused\w*|extern_kernels\.\w+|torch\.ops\.[\w.]+)\("
        return len(re.findall(call, "\n".join(code), re.MULTILINE))
    graph = torch.fx.experimental.proxy_tensor.make_fx(fn)(*args).graph
    return sum(not getattr(node.target, "is_view", True) for node in graph.nodes)


def compare(title: str, model: nn.Module, args: tuple[Tensor, ...]) -> Table:
    device = args[0].device
    exact = copy.deepcopy(model).double()(*in_float64(args))
    rows, milliseconds = {}, {}
    for name in ("eager", "inductor", "inductor_ext"):
        fn = model if name == "eager" else torch.compile(model, backend=name, fullgraph=True)
        output, code = (fn(*args), []) if name == "eager" else run_and_get_code(fn, *args)
        error = relative_error(Difference(output, exact))
        if name == "inductor_ext" and not error < max(4 * torch.finfo(output.dtype).eps, 1e-5):
            sys.exit(f"{title}: the result is off by {error:.1e}")
        rows[name] = [f"{error:.1e}", str(launches(fn, args, code))]
        if device.type == "cuda":
            milliseconds[name] = microseconds_per_call([fn], [args] * 2, device)[0] / 1000
    table = Table("", "relative error", "kernels", title=title, min_width=60)
    if milliseconds:
        table.add_column("ms per call")
        table.add_column("times as fast as stock")
    for name, row in rows.items():
        times = [milliseconds[name], milliseconds["inductor"] / milliseconds[name]] if milliseconds else []
        table.add_row(name, *row, *(f"{each:.2f}" for each in times))
    return table


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.float16) if on_gpu else ("cpu", torch.float32)
    batch, channels, length = (8, 2048, 1500) if on_gpu else (2, 256, 197)
    console = Console()
    console.print(
        f"On {torch.cuda.get_device_name() if on_gpu else 'the CPU'}, in {dtype}. Errors are against float64."
    )

    features = torch.randn(batch, channels, 65, 65, device=device, dtype=dtype)
    console.print(compare("Pyramid pooling head", PyramidPoolingHead(channels).to(device, dtype), (features,)))

    tokens = torch.randn(batch, length, 256, device=device, dtype=dtype)
    real = torch.arange(length, device=device) < torch.randint(length // 2, length, (batch, 1), device=device)
    console.print(compare("Transformer layer, padded batch", EncoderLayer(256, 4).to(device, dtype), (tokens, real)))
    if not on_gpu:
        console.print("The gains on whole models need a GPU, so nothing was timed. The README has an H100's figures.")


if __name__ == "__main__":
    main()
