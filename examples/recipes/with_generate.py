"""Generates with a static cache, and prints the tokens. On a GPU, transformers then compiles the decoding step."""

import torch
from language import ON_GPU, make_model, make_samples

device = "cuda" if ON_GPU else "cpu"
model = make_model().to(device).eval()
model.set_attn_implementation("eager")
if not ON_GPU:
    model.forward = torch.compile(model.forward)
prompts = torch.stack([each["input_ids"][:16] for each in make_samples()[:2]]).to(device)
tokens = model.generate(
    prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=12, use_cache=True, cache_implementation="static"
)
print("tokens", tokens[:, 16:].tolist())
