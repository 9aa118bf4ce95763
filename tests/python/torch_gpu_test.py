"""The backend and the elastic optimisers on a GPU, against the same work on the CPU."""

import pytest
import torch
import torch.distributed as dist
from elastic_support import METHODS, draw, results_of, wait_for_newcomer, wrap
from support import die, eventually
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

RANKS = 3
BUSY_CYCLES = 20_000_000  # About 10 ms.


def late(values, device):
    """On a GPU, it has its values only once the stream has got through a long kernel."""
    tensor, source = torch.zeros_like(values, device=device), values.to(device)
    if tensor.is_cuda:
        torch.cuda._sleep(BUSY_CYCLES)
    return tensor.copy_(source)


def collectives(rank, device):
    def own(*shape, dtype=torch.float32):
        return late(draw(rank, *shape).mul(4).round().to(dtype), device)

    def after(call, tensor, *arguments):
        call(tensor, *arguments)
        return tensor.double().cpu().numpy().tobytes()

    with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
        seen = [
            after(dist.all_reduce, own(count, dtype=dtype))
            for count in (1, 3_000_001)
            for dtype in (torch.float32, torch.bfloat16, torch.int64)
        ]
        seen += [
            after(dist.all_reduce, own(300, 400).T),
            after(dist.broadcast, own(500_000), 1),
            after(dist.all_gather_into_tensor, own(RANKS * 100_000), own(100_000)),
            after(dist.reduce_scatter_tensor, own(100_000), own(RANKS * 100_000)),
            after(dist.all_to_all_single, own(RANKS, 50_000), own(RANKS, 50_000)),
            after(dist.recv if rank else dist.send, own(70_000), rank ^ 1) if rank < 2 else None,
        ]
        dist.all_gather(parts := list(own(RANKS, 9)), own(9))
        future = dist.all_reduce(own(9), async_op=True).get_future()
        doubled = future.then(lambda done: done.value()[0] * 2).wait()
        return seen, torch.stack(parts).tolist(), doubled.tolist()


def test_collectives_wait_for_their_stream_and_give_what_the_cpu_gets(cluster):
    on_gpu, on_cpu = (cluster.run_torch(RANKS, collectives, each) for each in ("cuda", "cpu"))
    assert on_gpu == on_cpu


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 1100), nn.Tanh(), nn.Linear(1100, 1100)).to(device)


def backward(model, device, *seeds):
    inputs = torch.cat([draw(seed, 16, 8) for seed in seeds]).to(device)
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()


def weights_of(model):
    whole = (getattr(each, "full_tensor", each.detach)() for each in model.parameters())
    return torch.cat([each.detach().flatten().cpu() for each in whole]).numpy()


def parallel(rank, kind):
    device, model = "cuda", network("cuda")
    if kind == "ddp":
        model = DistributedDataParallel(model, bucket_cap_mb=1)
    elif kind == "fsdp":
        mesh = init_device_mesh(device, (RANKS,))
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        optimizer.zero_grad()
        ranks = range(RANKS) if kind == "plain" else [rank]
        backward(model, device, *(RANKS * step + each for each in ranks))
        optimizer.step()
    return weights_of(model)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_parallel_training_is_plain_training_on_the_whole_batch(cluster, kind):
    expected = cluster.spawn(parallel, 0, "plain").result()
    for weights in cluster.run_torch(RANKS, parallel, kind):
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)


def elastic(method, master, index, device, invitation):
    """Peer 1 dies at step 4, and peer 2 joins after step 8."""
    model = network(device)
    inner = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    if index == 2:
        eventually(invitation.exists)
    options = {"min_peers": 2, "rank_key": index, "group": device}
    with wrap(method, model, inner, master, **options) as trainer:
        while trainer.steps < 24:
            if trainer.steps == 4:  # What is in flight ends first, so both runs lose the same.
                trainer.communicator.barrier(on_peer_loss="retry")
                if index == 1:
                    die()
            if (index, trainer.steps) == (0, 8):
                wait_for_newcomer(trainer, invitation)
            trainer.zero_grad()
            backward(model, device, 3 * trainer.steps + index)
            trainer.step()
    assert len(trainer.contributors) == 2
    return weights_of(model)


@pytest.mark.parametrize("method", [*METHODS, "streaming"])
def test_an_elastic_run_with_a_death_and_a_join_ends_as_on_the_cpu(cluster, tmp_path, method):
    ends = {}
    for device in ("cuda", "cpu"):
        arguments = device, tmp_path / device
        peers = [cluster.spawn(elastic, method, cluster.address, n, *arguments) for n in range(3)]
        ends[device], _, newcomers = results_of(peers)
        assert ends[device].tobytes() == newcomers.tobytes()
    torch.testing.assert_close(ends["cuda"], ends["cpu"], rtol=0, atol=1e-5)
