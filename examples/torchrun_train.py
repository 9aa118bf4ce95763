"""An ordinary DDP or FSDP2 script. Only the backend's name is Ferrule's.

torchrun --standalone --nproc-per-node 2 examples/torchrun_train.py ddp
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parallelism", choices=["ddp", "fsdp"], type=str.lower)
parallelism = parser.parse_args().parallelism

dist.init_process_group("ferrule")
device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

torch.manual_seed(0)
teacher = nn.Linear(32, 4).to(device).requires_grad_(False)
model: nn.Module = nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 4)).to(device)
if parallelism == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters())

torch.manual_seed(dist.get_rank())
for step in range(101):
    inputs = torch.randn(64, 32, device=device)
    loss = (model(inputs) - teacher(inputs)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {mean:.4f}")
dist.destroy_process_group()
