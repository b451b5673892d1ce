"""Prints, as CSV, the time of four models on the Vulkan target and under stock Inductor on the CPU.

Both have frozen weights and run in float32. A time is that of a whole call, with its transfers. The script needs
``pip install transformers``, and downloads 0.7 GB of weights if ``--pretrained`` is given.
"""

import argparse
import csv
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from inductor_ext._measure import timing
from inductor_ext._measure.accuracy import Difference, relative_error

COLUMNS = ("ms per call", "Batch", "Stock on the CPU", "Vulkan", "Speed-up", "Error")


class Model(NamedTuple):
    published_as: str
    config: Callable[[], Any]  # It gives the same architecture without a download.
    inputs: Callable[[int], dict[str, Tensor]]  # It is given the batch size.
    batch: int

    def built(self, pretrained: bool) -> nn.Module:
        load = transformers.AutoModel
        model = load.from_pretrained(self.published_as) if pretrained else load.from_config(self.config())
        return (model.encoder if model.config.is_encoder_decoder else model).eval()


def _sentences(batch: int) -> dict[str, Tensor]:
    lengths = torch.randint(16, 128, (batch, 1))
    return {
        "input_ids": torch.randint(1000, 30000, (batch, 128)),
        "attention_mask": (torch.arange(128) < lengths).long(),
    }


MODELS = {
    "wav2vec2-base, 5 s": Model(
        "facebook/wav2vec2-base-960h",
        transformers.Wav2Vec2Config,
        lambda batch: {"input_values": torch.randn(batch, 80000)},
        batch=4,
    ),
    "Whisper-tiny encoder, 30 s": Model(
        "openai/whisper-tiny",
        transformers.WhisperConfig,
        lambda batch: {"input_features": torch.randn(batch, 80, 3000)},
        batch=4,
    ),
    "ResNet-18, 224 pixels": Model(
        "microsoft/resnet-18",
        lambda: transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]),
        lambda batch: {"pixel_values": torch.randn(batch, 3, 224, 224)},
        batch=32,
    ),
    "MiniLM-L6, 128 tokens": Model(
        "sentence-transformers/all-MiniLM-L6-v2",
        lambda: transformers.BertConfig(
            hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
        ),
        _sentences,
        batch=32,
    ),
}
CONTENDERS: dict[str, dict[str, Any]] = {
    "stock": {"backend": "inductor"},
    "vulkan": {"backend": "inductor_ext", "options": {"ext.target": "vulkan"}},
}


def milliseconds(call: Callable[[], Any]) -> float:
    """Returns the median time of the calls after the first, which may compile."""
    call()
    return 1e3 * timing.wall_seconds([call], devices=())[0]


@torch.no_grad()
@torch._inductor.config.patch(freezing=True)
def measured(name: str, batch: int, pretrained: bool) -> list[Any]:
    model, inputs = MODELS[name].built(pretrained), MODELS[name].inputs(batch)
    torch.compiler.reset()
    stock, ours = (torch.compile(model, dynamic=False, **options) for options in CONTENDERS.values())
    error = relative_error(Difference(ours(**inputs)[0], model(**inputs)[0]))
    return row(name, batch, milliseconds(lambda: stock(**inputs)), milliseconds(lambda: ours(**inputs)), error)


def row(name: str, batch: int, stock: float, ours: float, error: float) -> list[Any]:
    return [name, batch, f"{stock:.1f}", f"{ours:.1f}", f"{stock / ours:.1f}", f"{error:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, help="use this batch size for every model")
    parser.add_argument("--pretrained", action="store_true", help="use the published weights, and not random ones")
    args = parser.parse_args()
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(COLUMNS)
    for name, model in MODELS.items():
        writer.writerow(measured(name, args.batch or model.batch, args.pretrained))


if __name__ == "__main__":
    main()
