"""The elastic optimisers under churn, against one process that replays the same membership."""

import copy
import dataclasses
import logging
import math
import os
import signal
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import eventually
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import ferrule
from ferrule.torch import DiLoCo, GradientAveraging

STEPS, ROUND, FAULT_AT, JOIN_AT = 48, 4, 11, 23


def make_model(name):
    torch.manual_seed(0 if name in "ab" else 1)
    model = nn.Sequential(nn.Linear(8, 301), nn.Tanh(), nn.Linear(301, 301), nn.Linear(301, 1))
    model[0].bias.requires_grad_(False)
    model.register_parameter("unused", nn.Parameter(torch.randn(3)))
    return model


def loss_of(model, name, step):
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name}{step}".encode()))
    inputs = torch.randn(32, 8, generator=generator)
    return (model(inputs) - inputs.mean(1, keepdim=True)).square().mean()


def make_optimizer(model, method):
    """DiLoCo's has no state, which the replay would have to hand from peer to peer."""
    trained = [each for each in model.parameters() if each.requires_grad]
    if method is not None:
        return torch.optim.SGD(trained, lr=0.003), None
    optimizer = torch.optim.AdamW(trained, lr=0.0003, eps=1e-4)
    return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [20, 30], 0.5)


@dataclasses.dataclass
class Plan:
    master: str
    folder: Path
    method: dict | None  # DiLoCo's options.
    phase: str = "compute"
    fault: signal.Signals = signal.SIGKILL


def arm(plan, trainer):
    """Peer b meets its fault in the plan's phase of the next step."""

    def strike(*_):
        if not (plan.folder / "struck").exists():
            (plan.folder / "struck").touch()
            os.kill(os.getpid(), plan.fault)

    def after(owner, name):
        call = getattr(owner, name)
        setattr(owner, name, lambda *given, **more: (call(*given, **more), strike())[0])

    if plan.phase == "compute":
        strike()
    elif plan.phase == "reduce":
        after(trainer.communicator.start, "all_reduce")
    elif plan.phase == "vote":  # Its group has committed, and its siblings do not know yet.
        trainer._membership.site.vote = strike
    else:
        after(trainer.communicator, "all_gather")


def train(shard, name, plan):
    logging.getLogger("ferrule").setLevel(logging.ERROR)
    model = make_model(name)
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer, scheduler = make_optimizer(model, plan.method)
    options = {"name": name, "min_peers": 2, "port": 0, "scheduler": scheduler}
    options["peer_timeout"] = 2 if plan.fault == signal.SIGSTOP else 60
    if plan.method is None:
        trainer = GradientAveraging(
            model, optimizer, plan.master, sync_every=ROUND, max_grad_norm=0.5, **options
        )
    else:
        trainer = DiLoCo(
            model,
            optimizer,
            plan.master,
            inner_steps=ROUND,
            outer_momentum=0.5,
            **plan.method,
            **options,
        )
    history, losses = [], []
    with trainer:
        while trainer.steps < STEPS:
            if trainer.steps == FAULT_AT and name == "b" and shard == 0:
                arm(plan, trainer)
            if trainer.steps == JOIN_AT and name == "a":
                (plan.folder / "alone").touch()
                eventually((plan.folder / "waiting").exists)
            trainer.zero_grad()
            loss = loss_of(model, name, trainer.steps)
            loss.backward()
            trainer.step()
            losses.append(loss.item())
            history.append(sorted(peer.name for peer in trainer.contributors))
    history.append(sorted(peer.name for peer in trainer.contributors))
    weights = [getattr(each, "full_tensor", each.detach)().detach() for each in model.parameters()]
    return torch.cat([each.flatten() for each in weights]).numpy(), history, losses


def replay_averaging(history):
    model = make_model("a")
    optimizer, scheduler = make_optimizer(model, None)
    for step, names in enumerate(history[:STEPS]):
        optimizer.zero_grad()
        (sum(loss_of(model, name, step) for name in names) / len(names)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    return model


def replay_diloco(history, overlap):
    model = make_model("a")
    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.5, nesterov=True)

    def change_of(start, name, first):
        own = copy.deepcopy(start)
        inner, _ = make_optimizer(own, {})
        # Peer b comes back in the middle of a step, with a gradient that is of no use any more.
        for step in range(first + ((name, first) == ("b", JOIN_AT + 1)), first + ROUND):
            inner.zero_grad()
            loss_of(own, name, step).backward()
            inner.step()
        return [
            (old - new).detach()
            for old, new in zip(start.parameters(), own.parameters(), strict=True)
        ]

    def step_along(changes, model, outer):
        for parameter, *of_peers in zip(model.parameters(), *changes, strict=True):
            parameter.grad = sum(of_peers) / len(of_peers)
        outer.step()

    # With overlap, a peer starts from the step that its own change would cause. The mean of a round
    # is applied at the end of the next, unless somebody is about to join.
    starts, owed = {}, {}
    for first in range(0, STEPS, ROUND):
        names = history[first + ROUND - 1]
        changes = {name: change_of(starts.get(name, model), name, first) for name in "abc"}
        is_late = overlap and not first <= JOIN_AT < first + ROUND
        if owed:
            step_along([owed[name] for name in (names if is_late else "a")], model, outer)
        starts, owed = {}, changes if is_late else {}
        if not is_late:
            step_along([changes[name] for name in names], model, outer)
        for name, change in owed.items():
            starts[name], guess = copy.deepcopy((model, outer))
            step_along([change], starts[name], guess)
    if owed:
        step_along([owed[name] for name in history[STEPS]], model, outer)
    return model


def check(plan, survivor, other):
    (weights, history, losses), (other_weights, _, _) = survivor, other
    assert weights.tobytes() == other_weights.tobytes()
    assert history[7] == ["a", "b"] and history[JOIN_AT] == ["a"] and len(history[-1]) == 2
    assert max(losses[-4:]) < losses[0] / 3
    model = (
        replay_averaging(history)
        if plan.method is None
        else replay_diloco(history, plan.method.get("overlap", False))
    )
    expected = torch.cat([each.detach().flatten() for each in model.parameters()])
    tolerance = 1e-3 if plan.method and "quantize" in plan.method else 2e-6
    torch.testing.assert_close(torch.from_numpy(weights), expected, rtol=0, atol=tolerance)


def let_in(cluster, plan, peers):
    eventually(lambda: cluster.master.peers == peers)
    (plan.folder / "waiting").touch()


METHODS = [None, {}, {"overlap": True}]


@pytest.mark.parametrize("phase", ["compute", "reduce", "sync"])
@pytest.mark.parametrize("method", [*METHODS, {"overlap": True, "quantize": "int8"}], ids=str)
def test_a_peer_dies_and_another_joins(cluster, tmp_path, method, phase):
    plan = Plan(cluster.address, tmp_path, method, phase)
    a, b = (cluster.spawn(train, 0, name, plan) for name in "ab")
    assert b.result() is None
    eventually((tmp_path / "alone").exists)
    c = cluster.spawn(train, 0, "c", plan)
    let_in(cluster, plan, 2)
    check(plan, a.result(), c.result())


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_an_evicted_peer_comes_back_by_itself(cluster, tmp_path, method):
    plan = Plan(cluster.address, tmp_path, method, "reduce", signal.SIGSTOP)
    a, b = (cluster.spawn(train, 0, name, plan) for name in "ab")
    eventually((tmp_path / "alone").exists)
    os.kill(b.process.pid, signal.SIGCONT)
    let_in(cluster, plan, 2)
    check(plan, a.result(), b.result())


@pytest.mark.parametrize(
    ("method", "phase", "fault"),
    [
        (None, "compute", signal.SIGSTOP),
        (None, "reduce", signal.SIGKILL),
        (None, "vote", signal.SIGKILL),
        (None, "sync", signal.SIGKILL),
        ({}, "compute", signal.SIGKILL),
        ({"overlap": True}, "reduce", signal.SIGKILL),
        ({"overlap": True}, "vote", signal.SIGKILL),
    ],
    ids=str,
)
def test_a_sharded_site_leaves_and_joins_whole(cluster, tmp_path, method, phase, fault):
    plan = Plan(cluster.address, tmp_path, method, phase, fault)
    a, b = (cluster.spawn_torch(2, train, name, plan) for name in "ab")
    eventually((tmp_path / "alone").exists)
    b[0].process.kill()
    with pytest.raises(AssertionError, match="global rank 0"):
        b[1].result()
    # Each shard is in its group, and in that of its site.
    eventually(lambda: cluster.master.peers == 4)
    c = cluster.spawn_torch(2, train, "c", plan, backend="gloo")
    let_in(cluster, plan, 8)
    check(plan, a[0].result(), c[1].result())


def with_buffers(master, width, steps, folder):
    torch.manual_seed(steps)
    model = nn.Sequential(nn.Conv2d(2, width, 3), nn.BatchNorm2d(width)).to(
        memory_format=torch.channels_last
    )
    optimizer = torch.optim.Adam(model.parameters())
    with DiLoCo(model, optimizer, master, inner_steps=1, port=0) as trainer:
        arrived = trainer.steps, model[1].num_batches_tracked.item(), len(optimizer.state)
        (folder / "founded").touch()
        while len(trainer.contributors) < 2:
            model(torch.randn(4, 2, 5, 5)).square().mean().backward()
            trainer.step()
    return arrived, model[0].weight.tolist(), trainer.state_dict()["outer_momentum"].tolist()


def test_a_joiner_with_another_model_is_refused_and_the_run_goes_on(cluster, tmp_path):
    member = cluster.spawn(with_buffers, cluster.address, 3, 0, tmp_path)
    eventually((tmp_path / "founded").exists)
    with pytest.raises(
        AssertionError, match=r'has "0.weight" as \(4, 2, 3, 3\).* run has .*\(3, 2,'
    ):
        cluster.spawn(with_buffers, cluster.address, 4, 1, tmp_path).result()
    (steps, batches, states), *outer = cluster.spawn(
        with_buffers, cluster.address, 3, 2, tmp_path
    ).result()
    # The member has already run the batch of the step in which it admits.
    assert steps + 1 == batches > 1 and states == 4 and outer == list(member.result()[1:])


def test_a_run_resumes_from_a_checkpoint(cluster, tmp_path):
    def run(until, resume=None):
        model = make_model("a")
        optimizer, _ = make_optimizer(model, {})
        with DiLoCo(
            model, optimizer, cluster.address, inner_steps=2, port=0, resume=resume
        ) as trainer:
            while trainer.steps < until:
                trainer.zero_grad()
                loss_of(model, "a", trainer.steps).backward()
                trainer.step()
        with pytest.raises(ferrule.Closed):
            trainer.step()
        return trainer.state_dict()

    torch.save(run(4), tmp_path / "outer.pt")
    resumed = run(8, torch.load(tmp_path / "outer.pt"))
    assert torch.equal(resumed["outer_weights"], run(8)["outer_weights"])


class WithSharedState(torch.optim.SGD):
    def step(self):
        table = torch.ones(2)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("table", table)
        super().step()


def unlike(master, index):
    model = nn.Linear(2, 2)
    model.register_buffer("cache", torch.zeros(index), persistent=False)
    optimizer = WithSharedState(model.parameters(), lr=0.1 + index)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0 + 4 * index)
    options = {"min_peers": 2, "rank_key": index, "port": 0}
    with GradientAveraging(
        model, optimizer, master, scaler=scaler, sync_every=2, **options
    ) as trainer:
        start = model.bias.detach().clone()
        for factor in (1, math.inf if index else 1, 1):
            trainer.zero_grad()
            scaler.scale(model(torch.ones(2)).sum() * factor).backward()
            trainer.step()
        torch.testing.assert_close(model.bias.detach(), start - 0.2)
        optimizer.add_param_group({"params": nn.Parameter(torch.ones(1))})
        with pytest.raises(ferrule.InvalidArgument, match="have changed"):
            trainer.step()


def test_founders_that_differ_and_a_gradient_that_overflows(cluster):
    peers = [cluster.spawn(unlike, cluster.address, index) for index in range(2)]
    assert [peer.result() for peer in peers] == [None, None]


def diverging(master, index):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with DiLoCo(model, optimizer, master, inner_steps=1, min_peers=2, port=0) as trainer:
        (model(torch.ones(2)).sum() * (math.nan if index else 1)).backward()
        trainer.step()
    return len(trainer.contributors), bool(model.weight.isfinite().all())


def test_a_peer_that_diverges_leaves_alone(cluster):
    sound, diverged = (cluster.spawn(diverging, cluster.address, index) for index in range(2))
    assert sound.result() == (1, True)
    with pytest.raises(AssertionError, match="not finite"):
        diverged.result()


def under_the_first_fsdp(rank, master):
    model = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    with pytest.raises(ferrule.InvalidArgument, match="needs `site_group`"):
        GradientAveraging(model, torch.optim.SGD(model.parameters()), master, port=0)


def test_shards_without_a_mesh_are_not_taken_for_whole_models(cluster):
    assert cluster.run_torch(2, under_the_first_fsdp, cluster.address) == [None, None]
