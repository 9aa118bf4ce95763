"""The backend and the elastic optimisers on a GPU, against the same work on the CPU."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from elastic_support import METHODS, draw, results_of, wait_for_newcomer, wrap
from support import die, eventually, start_afresh
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import ferrule

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

RANKS = 3
BUSY_CYCLES = 20_000_000  # About 10 ms.
ORDERED = {"pg_options": {"stream_ordered": True}}


@pytest.fixture(params=["blocking", "ordered", "nccl"])
def way(request, monkeypatch):
    """The arguments of a process group. All its ranks share one GPU, which NCCL itself refuses."""
    if request.param != "nccl":
        return {"pg_options": {"stream_ordered": request.param == "ordered"}}
    library = subprocess.check_output([sys.executable, "-m", "ferrule", "nccl-path"], text=True)
    start_afresh(monkeypatch, LD_PRELOAD=library.strip())
    return {"backend": "nccl"}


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
        strided = own(300, 400).T  # PyTorch's backend for NCCL refuses it.
        seen += [
            after(
                dist.all_reduce, strided.contiguous() if dist.get_backend() == "nccl" else strided
            ),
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


def test_collectives_wait_for_their_stream_and_give_what_the_cpu_gets(cluster, way):
    on_gpu = cluster.run_torch(RANKS, collectives, "cuda", **way)
    assert on_gpu == cluster.run_torch(RANKS, collectives, "cpu")


def ahead_of_a_late_peer(rank, invitation):
    tensor, other = torch.ones(1 << 20, device="cuda"), torch.zeros(4, device="cuda")
    # A kernel's first launch may wait for all streams, so each of them runs once beforehand.
    dist.all_reduce(tensor.add_(0), async_op=True).wait()
    assert other.add_(1).tolist() == [1] * 4
    if rank == 1:
        eventually(invitation.exists)
    work = dist.all_reduce(tensor, async_op=True)
    assert other.add_(1).tolist() == [2] * 4  # Compute overlaps with the call.
    work.wait()
    tensor.add_(1)
    if rank == 0:
        assert not work.is_completed() and not torch.cuda.current_stream().query()
        invitation.touch()
    return set(tensor.tolist())


def test_an_ordered_wait_holds_the_stream_and_not_the_host(cluster, tmp_path):
    results = cluster.run_torch(2, ahead_of_a_late_peer, tmp_path / "invitation", **ORDERED)
    assert results == [{5}] * 2


def exchange(rank):
    sent, got = late(torch.full((70_000,), rank), "cuda"), torch.full((70_000,), -1, device="cuda")
    operations = [dist.P2POp(dist.irecv, got, 1 - rank), dist.P2POp(dist.isend, sent, 1 - rank)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return set(got.tolist())


def test_a_batch_of_messages_ends(cluster, way):
    assert cluster.run_torch(2, exchange, **way) == [{1}, {0}]


def losing(rank):
    tensor = torch.ones(1 << 20, device="cuda")
    dist.barrier()
    if rank == 2:
        [dist.recv(torch.empty(1), source) for source in (0, 1)]
        die()
    dist.all_reduce(tensor)
    dist.isend(torch.empty(1), 2)
    torch.cuda.synchronize()
    with pytest.raises(ferrule.PeerLost, match="global rank 2"):
        dist.all_reduce(tensor)
    return True


def test_a_lost_peer_releases_an_ordered_stream(cluster):
    assert cluster.run_torch(RANKS, losing, **ORDERED) == [True, True, None]


def on_the_second_gpu(rank):
    """The backend's threads start on the first device, whichever the program has selected."""
    torch.cuda.set_device(1)  # Or in PyTorch 2.11 this thread's own wait would create the context.
    tensor = torch.ones(300, 400, device="cuda:1").T
    future = dist.all_reduce(tensor, async_op=True).get_future()
    future.then(lambda done: done.value()[0] * 2).wait()
    dist.all_gather([torch.empty_like(tensor) for _ in range(2)], tensor)
    dist.barrier()
    torch.cuda.synchronize(tensor.device)
    return [torch._C._cuda_hasPrimaryContext(device) for device in (0, 1)]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("is_ordered", [False, True])
def test_no_context_appears_on_a_gpu_without_tensors(cluster, is_ordered):
    results = cluster.run_torch(2, on_the_second_gpu, pg_options={"stream_ordered": is_ordered})
    assert results == [[False, True]] * 2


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
    torch.cuda.set_device(0)  # Or a mesh would look for one GPU for each rank.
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
def test_parallel_training_is_plain_training_on_the_whole_batch(cluster, way, kind):
    expected = cluster.spawn(parallel, 0, "plain").result()
    for weights in cluster.run_torch(RANKS, parallel, kind, **way):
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
