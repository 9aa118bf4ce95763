"""The backend and the elastic optimisers in several sites, which labels make."""

import os
import socket
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from elastic_support import bits_of, draw, results_of, wrap
from support import die, eventually
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ferrule
from ferrule.torch._sync import Sync

BETWEEN_SITES = {"quantize": "int8", "between_sites": True}


def reduce_in_sites(rank, sites):
    options = {"site": sites[rank], "topology": "fixed", **BETWEEN_SITES}
    group = dist.new_group(backend="ferrule", pg_options=options)
    topology = group._get_backend(torch.device("cpu"))._group.communicator.topology
    assert topology.fixed and len(set(topology.site_of)) == len(set(sites))
    exact = torch.arange(8192.0).remainder(1000).square()
    for kept, op in (exact[:100], "AVG"), (exact.double(), "AVG"), (exact, "MAX"):
        dist.all_reduce(result := kept.clone(), getattr(dist.ReduceOp, op), group)
        assert torch.equal(result, kept)
    dist.all_gather_into_tensor(gathered := torch.empty(4 * 8192), exact, group)
    assert torch.equal(gathered, exact.repeat(4))

    dist.all_reduce(mean := exact.clone(), dist.ReduceOp.AVG, group)
    dist.reduce_scatter_tensor(part := torch.empty(2048), exact, dist.ReduceOp.AVG, group)
    errors = (mean - exact), (part - exact.chunk(4)[rank])
    return mean.numpy().tobytes(), [float(each.abs().max() / exact.max()) for each in errors]


@pytest.mark.parametrize("sites", ["aaaa", "abab"])
def test_the_backend_quantises_only_large_sums_and_only_between_sites(cluster, sites):
    means, errors = zip(*cluster.run_torch(4, reduce_in_sites, sites), strict=True)
    assert len(set(means)) == 1
    for error in (error for of_rank in errors for error in of_rank):
        assert 0 < error < 0.01 if "b" in sites else error == 0


def listeners_on_the_backup_network(rank, suffix):
    own = socket.inet_ntoa((127 << 24 | 1 << 23 | os.getpid()).to_bytes(4))
    group = dist.new_group(backend="ferrule", pg_options={"backup": own + suffix})
    dist.barrier(group)
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    prefix = socket.inet_aton(own)[::-1].hex().upper()
    return sum(row[1].startswith(prefix) and row[3] == "0A" for row in rows)


@pytest.mark.parametrize("suffix", ["", ":0"])
def test_the_master_of_the_backend_listens_on_the_backup_network_too(cluster, suffix):
    assert cluster.run_torch(2, listeners_on_the_backup_network, suffix) == [2, 1]


def make_model():
    torch.manual_seed(0)
    model = nn.Linear(256, 256)
    model.register_parameter("unused", nn.Parameter(torch.ones(3)))
    return model


def train(master, method, rank, options):
    model = make_model()
    inner = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
    with wrap(method, model, inner, master, min_peers=2, rank_key=rank, **options) as trainer:
        while trainer.steps < 6:
            trainer.zero_grad()
            model(draw(rank + 2 * trainer.steps, 8, 256)).square().mean().backward()
            trainer.step()
        saved = trainer.state_dict()
    assert model.unused.tolist() == [1, 1, 1]
    return model.weight.detach().numpy(), sorted(saved), sorted(saved["ferrule"])


@pytest.mark.parametrize("method", ["averaging", "diloco"])
def test_a_wrapper_quantises_only_between_sites(cluster, method):
    def run(sites, **options):
        options |= {"group": f"{sites} {len(options)}", "topology": "fixed"}
        first, second = results_of(
            [
                cluster.spawn(train, cluster.address, method, rank, options | {"site": site})
                for rank, site in enumerate(sites)
            ]
        )
        assert (first[0] == second[0]).all()
        return first

    exact, together, apart = run("ab"), run("aa", **BETWEEN_SITES), run("ab", **BETWEEN_SITES)
    assert (together[0] == exact[0]).all()
    assert 0 < abs(apart[0] - exact[0]).max() < 1e-4
    assert apart[1:] == exact[1:]


@pytest.mark.parametrize("method", ["averaging", "diloco"])
def test_a_wrapper_names_what_it_cannot_quantise(cluster, method):
    model = make_model().double()
    arguments = method, model, torch.optim.SGD(model.parameters()), cluster.address
    with pytest.raises(ferrule.InvalidArgument, match="`between_sites` needs a codec"):
        wrap(*arguments, between_sites=True)
    with pytest.raises(ferrule.InvalidArgument, match="`between_sites` is 'no'"):
        wrap(*arguments, quantize="int8", between_sites="no")
    if method == "averaging":
        with pytest.raises(ferrule.InvalidArgument, match="gradients of torch.float64"):
            wrap(*arguments, quantize="int8")


def catch_up(master, method, folder, rank, victim):
    """Rank 0 has trained alone in one site when three newcomers come from another.

    Returns the weights, and the most bytes that this peer has sent in one sync.
    """
    model = make_model()
    inner = torch.optim.AdamW(model.parameters())
    sent, transfer = [], Sync.transfer

    def counting_transfer(sync):
        before = sum(sync._group.statistics().bytes_sent)
        transfer(sync)
        sent.append(sum(sync._group.statistics().bytes_sent) - before)

    Sync.transfer = counting_transfer
    if rank == victim:  # It has got the state for its site, and is about to pass it on.
        Sync._send_own_state = lambda *_: die()
    if rank > 0:
        eventually((folder / "invited").exists)
    with wrap(method, model, inner, master, site="abbb"[rank], rank_key=rank) as trainer:
        while trainer.steps < 9:
            if rank == 0 and trainer.steps == 2:
                (folder / "invited").touch()
                eventually(lambda: trainer.communicator.count_waiting().waiting == 3)
            trainer.zero_grad()
            model(draw(rank, 8, 256)).square().mean().backward()
            trainer.step()
        assert int(inner.state[model.weight]["step"]) == 9
    return bits_of(model), max(sent)


# The weights, Adam's two moments, and DiLoCo's outer momentum and copy of the weights.
@pytest.mark.parametrize(("method", "copies"), [("averaging", 3), ("diloco", 5)])
@pytest.mark.parametrize("victim", [None, 1])
def test_the_state_crosses_once_to_a_site_of_newcomers(cluster, tmp_path, method, copies, victim):
    peers = [
        cluster.spawn(catch_up, cluster.address, method, tmp_path, rank, victim)
        for rank in range(4)
    ]
    results = [each for each in results_of(peers) if each is not None]
    assert len(results) == (4 if victim is None else 3)
    assert len({bits for bits, _ in results}) == 1
    state_bytes = copies * 256 * 256 * 4
    assert 0.5 * state_bytes < results[0][1] < 1.2 * state_bytes


def sharded(shard, master, label):
    model = make_model()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    inner = torch.optim.SGD(model.parameters())
    with wrap("averaging", model, inner, master, min_peers=2, site=label) as trainer:
        model(draw(0, 8, 256)).sum().backward()
        trainer.step()
        return trainer.communicator.topology.site_of


@pytest.mark.parametrize(
    ("labels", "sites"), [(("", ""), (0, 0)), (("eu", "eu"), (0, 0)), (("eu", "us"), (0, 1))]
)
def test_sharded_replicas_are_in_the_sites_that_their_labels_say(cluster, labels, sites):
    replicas = [cluster.spawn_torch(2, sharded, cluster.address, label) for label in labels]
    assert results_of(replicas[0] + replicas[1]) == [sites] * 4
