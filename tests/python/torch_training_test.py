"""DDP, FSDP2 and HSDP train as they do on Gloo."""

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def train(rank, kind, folder):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 301), nn.Tanh(), nn.Linear(301, 301), nn.Linear(301, 1))
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)
    else:
        shape, names = ((2, 2), ("copies", "shards")) if kind == "hsdp" else ((4,), None)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    torch.manual_seed(rank)
    losses = []
    for _ in range(20):
        inputs = torch.randn(32, 16)
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    checkpoint.save(model.state_dict(), checkpoint_id=folder)
    return losses


@pytest.mark.parametrize("kind", ["ddp", "fsdp", "hsdp"])
def test_losses_match_gloo(cluster, tmp_path, kind):
    ours, gloo = (
        torch.tensor(cluster.run_torch(4, train, kind, tmp_path / backend, backend=backend))
        for backend in ("ferrule", "gloo")
    )
    torch.testing.assert_close(ours, gloo, rtol=1e-4, atol=1e-6)
    assert (ours[:, -1] < ours[:, 0] / 10).all()
