"""One layer of each Hugging Face model that writes its attention out, with random weights."""

import pytest
import torch

from inductor_ext._core.decisions import collecting_decisions
from inductor_ext._measure.accuracy import Difference, relative_error

transformers = pytest.importorskip("transformers")

_TEXT = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
_DECODER = {**_TEXT, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "use_cache": False}
_IMAGE = {"image_size": 24, "patch_size": 4}

# Each entry holds the name of the model's class, the arguments of its configuration, and its number of attentions.
MODELS = {
    "bert": ("BertModel", _TEXT, 1),
    "gpt2": ("GPT2Model", {"vocab_size": 50, "n_embd": 32, "n_head": 2, "n_layer": 1, "use_cache": False}, 1),
    "llama": ("LlamaModel", _DECODER, 1),
    "gemma2": ("Gemma2Model", {**_DECODER, "sliding_window": 8, "attn_logit_softcapping": 0.5}, 1),
    "gpt-oss": (
        "GptOssModel",
        {
            **_DECODER,
            "sliding_window": 8,
            "num_local_experts": 2,
            "num_experts_per_tok": 1,
            "experts_implementation": "batched_mm",
        },
        1,
    ),
    "t5": (
        "T5Model",
        {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_heads": 2, "num_layers": 1, "use_cache": False},
        3,
    ),
    "deberta-v2": (
        "DebertaV2Model",
        {**_TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
        1,
    ),
    "swin": ("SwinModel", {**_IMAGE, "embed_dim": 32, "depths": [2], "num_heads": [2], "window_size": 3}, 2),
    "beit": ("BeitModel", {**_TEXT, **_IMAGE, "use_relative_position_bias": True}, 1),
    "sam": (
        "SamVisionModel",
        {
            **_TEXT,
            **_IMAGE,
            "mlp_dim": 32,
            "output_channels": 8,
            "num_hidden_layers": 2,
            "window_size": 4,
            "global_attn_indexes": [1],
        },
        2,
    ),
}


def inputs_of(model):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 24, 24)}
    tokens = torch.randint(1, 50, (2, 21))
    inputs = {"input_ids": tokens, "attention_mask": (torch.arange(21) < torch.tensor([[21], [13]])).long()}
    return inputs | ({"decoder_input_ids": tokens[:, :9]} if model.config.is_encoder_decoder else {})


def made(name):
    class_name, arguments, _ = MODELS[name]
    kind = getattr(transformers, class_name)
    model = kind(kind.config_class(**arguments, attn_implementation="eager")).eval()
    for parameter in model.parameters():  # Biases and tables start at zero, which would hide a wrong use of them.
        parameter.detach().add_(torch.randn_like(parameter) / 10)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
def test_the_attention_is_fused_and_matches_eager(triton, name, grad):
    model = made(name)
    inputs = {name: each.to(triton.device) for name, each in inputs_of(model).items()}
    trained = list(model.to(triton.device).parameters())

    def results(fn):
        with torch.set_grad_enabled(grad):
            output = fn(**inputs).last_hidden_state
        seed = torch.arange(output.numel()).view_as(output).to(output).sin()
        gradients = torch.autograd.grad(output, trained, seed, materialize_grads=True) if grad else ()
        return output, *([torch.cat([each.flatten() for each in gradients])] if grad else [])

    with collecting_decisions() as decisions, torch.backends.cudnn.flags(enabled=False):
        got, want = results(triton.compile(model)), results(model)
    attentions = [each for each in decisions if each.op is torch.ops.inductor_ext.attention.default]
    assert [each.choice for each in attentions] == ["Triton tile kernel"] * MODELS[name][2], attentions
    assert all(relative_error(Difference(*pair)) < 1e-5 for pair in zip(got, want))
