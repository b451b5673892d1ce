"""Trains with DistributedDataParallel under torchrun, and prints the loss of each step on each rank."""

import os

import torch
import torch.distributed as dist
from language import ON_GPU, make_batches, make_model

# Gloo also lets ranks share a GPU. With one GPU for each rank, NCCL is faster.
dist.init_process_group("gloo")
device = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}" if ON_GPU else "cpu"
model = torch.compile(torch.nn.parallel.DistributedDataParallel(make_model().to(device)))
optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
losses = []
for batch in list(make_batches())[dist.get_rank() :: dist.get_world_size()]:
    with torch.autocast("cuda", torch.bfloat16, enabled=ON_GPU):
        loss = model(**{name: each.to(device) for name, each in batch.items()}).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"rank {dist.get_rank()} losses {losses}")
dist.destroy_process_group()
