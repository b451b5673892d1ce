"""The model and the data of the recipes. No recipe imports inductor-ext, since ``inductor-ext run`` brings it in."""

import torch
import transformers
from torch import Tensor

ON_GPU = torch.cuda.is_available()
STEPS, BATCH, TOKENS = (20, 8, 512) if ON_GPU else (4, 2, 32)


def make_model() -> transformers.GPT2LMHeadModel:
    """Returns GPT-2 with random weights, or a tiny one on a CPU. It has no dropout, so that runs can be compared."""
    torch.manual_seed(0)
    sizes = {} if ON_GPU else {"n_layer": 1, "n_embd": 32, "n_head": 2, "vocab_size": 256}
    config = transformers.GPT2Config(
        **sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=None, use_cache=False
    )
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # The model would otherwise log a warning, at which Dynamo breaks the graph.
    return model


def make_samples() -> list[dict[str, Tensor]]:
    """Returns sequences that count upwards, which the model starts to learn within a few steps."""
    sequences = [torch.arange(start, start + TOKENS) % 200 for start in range(STEPS * BATCH)]
    return [{"input_ids": each, "labels": each} for each in sequences]


def make_batches() -> torch.utils.data.DataLoader[dict[str, Tensor]]:
    return torch.utils.data.DataLoader(make_samples(), batch_size=BATCH)
