"""Fifteen models from transformers and timm, with random weights. Most are cut to between two and eight blocks.

Each builder imports its library itself, because neither is a dependency of this package.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

_CPU_BATCH, _CPU_SHRINKAGE = 2, 4


@dataclass(frozen=True)
class Inputs:
    """Makes random inputs. Their sizes are given for a GPU, and are cut down for a CPU."""

    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.device.type == "cpu" else torch.bfloat16

    def length(self, on_gpu: int) -> int:
        return on_gpu // _CPU_SHRINKAGE if self.device.type == "cpu" else on_gpu

    def floats(self, batch: int, *shape: int) -> Tensor:
        return torch.randn(self._batch(batch), *shape, dtype=self.dtype, device=self.device)

    def images(self, batch: int, side: int) -> Tensor:
        return self.floats(batch, 3, side, side)

    def integers(self, limit: int, batch: int, *shape: int) -> Tensor:
        return torch.randint(limit, (self._batch(batch), *shape), device=self.device)

    def padded_tokens(self, batch: int, length: int, width: int) -> tuple[Tensor, Tensor]:
        """Returns embedded tokens, and a mask that hides the last tenth of every second sequence."""
        tokens = self.floats(batch, self.length(length), width)
        mask = torch.ones(tokens.shape[:2], dtype=torch.long, device=self.device)
        mask[::2, -(tokens.shape[1] // 10) :] = 0
        return tokens, mask

    def labelled_pixels(self, batch: int, side: int, classes: int) -> tuple[Tensor, Tensor]:
        side = self.length(side)
        return self.images(batch, side), self.integers(classes, batch, side, side)

    def _batch(self, on_gpu: int) -> int:
        return min(on_gpu, _CPU_BATCH) if self.device.type == "cpu" else on_gpu


class Built(NamedTuple):
    module: nn.Module
    forward: Callable[..., Tensor]  # It takes the module and then the inputs.
    inputs: tuple[Tensor, ...]


@dataclass(frozen=True)
class Model:
    name: str
    title: str
    library: str
    build: Callable[[Inputs], Built]
    is_trained: bool = False
    has_dropout: bool = False  # The dropout of every other model is switched off.


def _from_timm(architecture: str, batch: int, side: int, **changes: Any) -> Callable[[Inputs], Built]:
    def build(make: Inputs) -> Built:
        import timm

        return Built(timm.create_model(architecture, **changes), _called, (make.images(batch, side),))

    return build


def _called(model: nn.Module, x: Tensor) -> Tensor:
    return model(x)


def _hidden_state(model: nn.Module, x: Tensor) -> Tensor:
    return model(x).last_hidden_state


def _encoded(model: nn.Module, tokens: Tensor, mask: Tensor) -> Tensor:
    return model(inputs_embeds=tokens, attention_mask=mask).last_hidden_state


def _loss_of_pixels(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return model(images, labels=labels).loss


def _loss_of_next_tokens(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss


def _with_math_attention(build: Callable[[Inputs], Built]) -> Callable[[Inputs], Built]:
    def changed(make: Inputs) -> Built:
        built = build(make)

        def forward(model: nn.Module, *inputs: Tensor) -> Tensor:
            with sdpa_kernel(SDPBackend.MATH):
                return built.forward(model, *inputs)

        return built._replace(forward=forward)

    return changed


def _conformer(make: Inputs) -> Built:
    from transformers import Wav2Vec2ConformerConfig, Wav2Vec2ConformerModel

    model = Wav2Vec2ConformerModel(Wav2Vec2ConformerConfig(num_hidden_layers=4))
    return Built(model, _hidden_state, (make.floats(12, make.length(160000)),))


def _lfm2(make: Inputs) -> Built:
    from transformers import Lfm2Config, Lfm2Model

    def forward(model: nn.Module, tokens: Tensor) -> Tensor:
        return model(inputs_embeds=tokens, use_cache=False).last_hidden_state

    layers = ["conv", "conv", "full_attention", "conv"]
    sizes: dict[str, Any] = {"vocab_size": 8, "hidden_size": 1024, "intermediate_size": 6656, "num_attention_heads": 16}
    model = Lfm2Model(Lfm2Config(num_hidden_layers=4, layer_types=layers, **sizes))
    return Built(model, forward, (make.floats(8, make.length(2048), 1024),))


def _upernet(make: Inputs) -> Built:
    from transformers import ConvNextConfig, UperNetConfig, UperNetForSemanticSegmentation

    stages: dict[str, Any] = {"out_features": [f"stage{number}" for number in (1, 2, 3, 4)]}
    backbone = ConvNextConfig(depths=[1, 1, 1, 1], hidden_sizes=[96, 192, 384, 768], **stages)
    labels: dict[str, Any] = {"num_labels": 150}
    model = UperNetForSemanticSegmentation(UperNetConfig(backbone_config=backbone, use_auxiliary_head=False, **labels))
    return Built(model, _loss_of_pixels, make.labelled_pixels(4, 512, 150))


def _segformer(make: Inputs) -> Built:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    labels: dict[str, Any] = {"num_labels": 150}
    model = SegformerForSemanticSegmentation(SegformerConfig(drop_path_rate=0.0, **labels))
    return Built(model, _loss_of_pixels, make.labelled_pixels(8, 512, 150))


def _swin(make: Inputs) -> Built:
    from transformers import SwinConfig, SwinModel

    config = SwinConfig(depths=[2, 2, 2, 2], drop_path_rate=0.0, **_WRITTEN_OUT)
    return Built(SwinModel(config, add_pooling_layer=False), _hidden_state, (make.images(64, 224),))


def _t5(make: Inputs) -> Built:
    from transformers import T5Config, T5EncoderModel

    config = T5Config(vocab_size=8, d_model=768, d_ff=3072, num_heads=12, num_layers=4, **_WRITTEN_OUT)
    return Built(T5EncoderModel(config), _encoded, make.padded_tokens(16, 1024, 768))


def _deberta(make: Inputs) -> Built:
    from transformers import DebertaV2Config, DebertaV2Model

    sizes: dict[str, Any] = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    positions: dict[str, Any] = {"pos_att_type": ["p2c", "c2p"], "position_buckets": 256, "share_att_key": True}
    config = DebertaV2Config(
        vocab_size=8, num_hidden_layers=4, relative_attention=True, position_biased_input=False, **sizes, **positions
    )
    return Built(DebertaV2Model(config), _encoded, make.padded_tokens(32, 512, 768))


def _gemma2(make: Inputs) -> Built:
    from transformers import Gemma2Config, Gemma2ForCausalLM

    model = Gemma2ForCausalLM(Gemma2Config(num_hidden_layers=2, **_WRITTEN_OUT))
    return Built(model, _loss_of_next_tokens, (make.integers(model.config.vocab_size, 2, make.length(2048)),))


def _gpt2(make: Inputs) -> Built:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=6, attn_pdrop=0.0))
    model.loss_type = "ForCausalLM"  # Without it, the model logs a warning, which breaks the graph.
    return Built(model, _loss_of_next_tokens, (make.integers(model.config.vocab_size, 16, make.length(1024)),))


def _sam(make: Inputs) -> Built:
    from transformers import SamVisionConfig, SamVisionModel

    side = make.length(1024)
    # With the default of 1e-10, the weights would be too small for the check of the results to mean anything.
    config = SamVisionConfig(
        num_hidden_layers=4, global_attn_indexes=[1, 3], image_size=side, initializer_range=0.02, **_WRITTEN_OUT
    )
    return Built(SamVisionModel(config), _hidden_state, (make.images(2, side),))


_WRITTEN_OUT: dict[str, Any] = {"attn_implementation": "eager"}
_vit = _from_timm("vit_base_patch16_384", 32, 384, depth=4)
_pvt = _from_timm("pvt_v2_b2_li", 64, 288, depths=(1, 1, 1, 1))
_convnext = _from_timm("convnext_tiny", 128, 224, depths=(2, 2, 2, 2))

MODELS = [
    Model("vit", "ViT-B, math attention", "timm", _with_math_attention(_vit)),
    Model("conformer", "wav2vec2-Conformer, math attention", "transformers", _with_math_attention(_conformer)),
    Model("lfm2", "LFM2, training", "transformers", _lfm2, is_trained=True),
    Model("pvt", "PVTv2-linear, training", "timm", _pvt, is_trained=True),
    Model("upernet", "UperNet with its loss, training", "transformers", _upernet, is_trained=True),
    Model("segformer", "SegFormer with its loss, training", "transformers", _segformer, is_trained=True),
    Model("convnext", "ConvNeXt, training", "timm", _convnext, is_trained=True),
    Model("mobilenet", "MobileNetV2", "timm", _from_timm("mobilenetv2_100", 256, 224)),
    Model("resnet", "ResNet-18, training", "timm", _from_timm("resnet18", 256, 224), is_trained=True),
    Model("swin", "Swin, training", "transformers", _swin, is_trained=True),
    Model("t5", "T5 encoder with dropout, training", "transformers", _t5, is_trained=True, has_dropout=True),
    Model("deberta", "DeBERTa-v2", "transformers", _deberta),
    Model("gemma2", "Gemma 2 with its loss, training", "transformers", _gemma2, is_trained=True),
    Model("gpt2", "GPT-2 with its loss, training", "transformers", _gpt2, is_trained=True),
    Model("sam", "SAM's image encoder", "transformers", _sam),
]
