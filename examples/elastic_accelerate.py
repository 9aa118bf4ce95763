"""One peer of a DiLoCo run in a loop of Accelerate's. Start any number, at any time.

FERRULE_MASTER=localhost python examples/elastic_accelerate.py
"""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ferrule.torch import DiLoCo, ElasticSampler

STEPS = 60

points = torch.randn(4096, 8, generator=torch.Generator().manual_seed(0))
dataset = TensorDataset(points, points.sum(1, keepdim=True).tanh())
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
accelerator = Accelerator(gradient_accumulation_steps=2)

inner = torch.optim.AdamW(model.parameters(), 0.01)
with DiLoCo(model, inner, inner_steps=5, outer_momentum=0.5) as elastic:
    model, optimizer, loader, scheduler = accelerator.prepare(
        model,
        elastic,
        DataLoader(dataset, batch_size=16, sampler=ElasticSampler(dataset, elastic)),
        torch.optim.lr_scheduler.CosineAnnealingLR(elastic, STEPS),
    )
    for inputs, targets in loader:
        if elastic.steps == STEPS:
            break
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(inputs), targets)
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
print(f"loss {loss:.4f} with {len(elastic.contributors)} peers")
