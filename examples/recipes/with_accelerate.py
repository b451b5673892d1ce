"""Trains with accelerate, and prints the loss of each step."""

import accelerate
import torch
from language import ON_GPU, make_batches, make_model

accelerator = accelerate.Accelerator(dynamo_backend="inductor", mixed_precision="bf16" if ON_GPU else "no")
model = make_model()
model, optimizer, batches = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 5e-5), make_batches())
losses = []
for batch in batches:
    loss = model(**batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
accelerator.print("losses", losses)
