"""Library models with random weights, as factories for ``inductor-ext compare`` and ``time_model``.

Needs ``pip install transformers timm``. Those in ``TRAINED`` are in training mode, for ``--backward``.
"""

import functools
from collections.abc import Callable
from typing import Any

import timm
import torch
import transformers
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

Made = tuple[Callable[..., Any], tuple[Tensor, ...]]

_ON_GPU = torch.cuda.is_available()
_PLACE: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16} if _ON_GPU else {}


def _random(batch_on_gpu: int, *shape: int) -> Tensor:
    return torch.randn(batch_on_gpu if _ON_GPU else 2, *shape, **_PLACE)


def _without_dropout(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, (nn.Dropout, nn.Dropout2d)):
            module.p = 0.0
    return model.to(**_PLACE)


def vit() -> Made:
    model = timm.create_model("vit_base_patch16_384", depth=4).to(**_PLACE).eval()

    def forward(images: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):
            return model(images)

    return forward, (_random(32, 3, 384, 384),)


def conformer() -> Made:
    config = transformers.Wav2Vec2ConformerConfig(num_hidden_layers=4)
    model = transformers.Wav2Vec2ConformerModel(config).to(**_PLACE).eval()
    return lambda audio: model(audio).last_hidden_state, (_random(8, 160000 if _ON_GPU else 16000),)


def t5() -> Made:
    """This is the encoder of T5-base. Its attention is written out, and has a bias, a mask of padding and dropout."""
    sizes = {"vocab_size": 8, "d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": 4}
    model = transformers.T5EncoderModel(transformers.T5Config(**sizes, attn_implementation="eager")).to(**_PLACE)
    tokens = _random(16, 1024 if _ON_GPU else 128, 768)
    mask = torch.ones(tokens.shape[:2], dtype=torch.long, device=tokens.device)
    mask[::2, -100:] = 0
    return lambda tokens, mask: model(inputs_embeds=tokens, attention_mask=mask).last_hidden_state, (tokens, mask)


def lfm2() -> Made:
    layers = ["conv", "conv", "full_attention", "conv"]
    sizes = {"vocab_size": 8, "hidden_size": 1024, "intermediate_size": 6656, "num_attention_heads": 16}
    model = _without_dropout(
        transformers.Lfm2Model(transformers.Lfm2Config(num_hidden_layers=4, layer_types=layers, **sizes))
    )
    tokens = _random(8, 2048 if _ON_GPU else 128, 1024)
    return lambda tokens: model(inputs_embeds=tokens, use_cache=False).last_hidden_state, (tokens,)


def pvt() -> Made:
    return _without_dropout(timm.create_model("pvt_v2_b2_li", depths=(1, 1, 1, 1))), (_random(64, 3, 288, 288),)


def upernet() -> Made:
    stages = [f"stage{number}" for number in (1, 2, 3, 4)]
    backbone = transformers.ConvNextConfig(depths=[1, 1, 1, 1], hidden_sizes=[96, 192, 384, 768], out_features=stages)
    config = transformers.UperNetConfig(backbone_config=backbone, use_auxiliary_head=False)
    model = _without_dropout(transformers.UperNetForSemanticSegmentation(config))
    side = 512 if _ON_GPU else 224
    return lambda images: model(images).logits, (_random(8, 3, side, side),)


def segformer(batch: int = 8) -> Made:
    """This is the whole of SegFormer-B0, with its loss over 150 classes at the size of the image."""
    config = transformers.SegformerConfig(num_labels=150, drop_path_rate=0.0)
    model = _without_dropout(transformers.SegformerForSemanticSegmentation(config))
    images = _random(batch, 3, *[512 if _ON_GPU else 128] * 2)
    labels = torch.randint(150, images[:, 0].shape, device=images.device)
    return lambda images, labels: model(images, labels=labels).loss, (images, labels)


def gpt2() -> Made:
    model = _without_dropout(transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4, attn_pdrop=0.0)))
    model.loss_type = "ForCausalLM"  # Without it, the model logs a warning, which breaks the graph.
    tokens = torch.randint(50257, (8, 1024) if _ON_GPU else (2, 128), device=model.device)
    return lambda tokens: model(tokens, labels=tokens, use_cache=False).loss, (tokens,)


def mobilenet() -> Made:
    return timm.create_model("mobilenetv2_100").to(**_PLACE).eval(), (_random(256, 3, 224, 224),)


def convnext() -> Made:
    """This is the whole of ConvNeXt-T, with 18 blocks."""
    return _without_dropout(timm.create_model("convnext_tiny")), (_random(128, 3, 224, 224),)


INFERRED = {"vit": vit, "conformer": conformer, "mobilenet": mobilenet}
TRAINED: dict[str, Callable[[], Made]] = {
    **{"t5": t5, "lfm2": lfm2, "pvt": pvt, "upernet": upernet, "convnext": convnext, "gpt2": gpt2},
    **{"segformer": segformer, "segformer32": functools.partial(segformer, 32)},
}
