"""DiLoCo with `round_seconds`. Every gradient is constant, so the weights count the steps."""

import pytest
import torch
import torch.distributed as dist
from elastic_support import record_warnings, results_of, wrap
from support import PATIENCE_S, eventually
from torch import nn

import ferrule

NEUTRAL = {"outer_lr": 1, "outer_momentum": 0}


def build(master, name, **options):
    model = nn.ParameterList([torch.zeros(2, dtype=torch.float64)])
    inner = torch.optim.SGD(model.parameters(), 1)
    scheduler = torch.optim.lr_scheduler.ConstantLR(inner, 1)
    options |= {"name": name, "rank_key": ord(name), "scheduler": scheduler, **NEUTRAL}
    return model[0], scheduler, wrap("timed", model, inner, master, **options)


def step(weights, trainer, column):
    weights.grad = -torch.eye(2, dtype=torch.float64)[column]
    trainer.step()


def finish_round(weights, trainer, column):
    """Returns the steps that this peer has made."""
    before, count = trainer.steps, 0
    while trainer.steps == before:
        step(weights, trainer, column)
        count += 1
    return count


def hand_in_three_steps(master, column):
    weights, scheduler, trainer = build(
        master, "ab"[column], min_peers=2, round_seconds=2, grace_seconds=PATIENCE_S
    )
    if column:
        for _ in range(3):
            step(weights, trainer, column)
        count = 3
    else:
        count = finish_round(weights, trainer, column)
    trainer.close(hand_in=True)
    return count, trainer.steps, scheduler.last_epoch, weights.tolist()


def test_each_peer_counts_by_its_steps_and_the_schedule_by_those_of_all(cluster):
    (many, *fast), (few, *slow) = results_of(
        [cluster.spawn(hand_in_three_steps, cluster.address, each) for each in (0, 1)]
    )
    total = many + few
    assert fast == slow == [total, total, pytest.approx([many**2 / total, few**2 / total])]


def names_of(trainer):
    return "".join(peer.name for peer in trainer.contributors)


def beside_a_late_peer(master, folder, name):
    """Peer b is stuck in a step while a ends rounds and admits c. All then end a round together."""
    warnings = record_warnings()
    if name == "c":
        eventually((folder / "invited").exists)
    weights, scheduler, trainer = build(master, name, min_peers=2, grace_seconds=0.5)
    with trainer:
        with pytest.raises(ferrule.InvalidArgument, match="cannot make calls on `communicator`"):
            trainer.communicator.barrier()
        if name == "b":
            own, weights.grad = trainer.communicator, torch.full_like(weights, 1e9)
            eventually((folder / "joined").exists)
            trainer.step()
            assert "was late for a round" in warnings()[-1] and trainer.communicator is own
        while names_of(trainer) != "abc":
            finish_round(weights, trainer, 0)
            if names_of(trainer) in ("a", "ac"):
                (folder / ("invited" if names_of(trainer) == "a" else "joined")).touch()
    return trainer.steps, scheduler.last_epoch, weights.tolist()


def test_a_late_peer_sits_rounds_out_and_holds_up_neither_members_nor_newcomers(cluster, tmp_path):
    peers = [cluster.spawn(beside_a_late_peer, cluster.address, tmp_path, name) for name in "abc"]
    first, *others = results_of(peers)
    assert others == [first] * 2 and first[0] == first[1] and first[2][0] > 0 == first[2][1]


def behind_in_a_slow_step(master, folder, name):
    """Peer b goes back alone, and the run brings it level while it is between its two passes."""
    weights, _, trainer = build(master, name, min_peers=2, grace_seconds=0.2)
    with trainer:
        saved = trainer.state_dict()
        finish_round(weights, trainer, 0)
        if name == "b":
            trainer.load_state_dict(saved)
            loss = weights.square().sum()
            eventually(lambda: trainer.steps)
            loss.backward()
            (folder / "through").touch()
        while not (folder / "through").exists():
            finish_round(weights, trainer, 0)
    return True


def test_the_thread_of_a_late_peer_leaves_its_model_alone(cluster, tmp_path):
    peers = [cluster.spawn(behind_in_a_slow_step, cluster.address, tmp_path, name) for name in "ab"]
    assert results_of(peers) == [True, True]


def test_a_schedule_with_an_end_is_not_stepped_past_it(cluster):
    model = nn.Linear(2, 2)
    inner = torch.optim.SGD(model.parameters(), 1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(inner, 1, total_steps=5)
    with wrap("timed", model, inner, cluster.address, scheduler=scheduler) as trainer:
        while trainer.steps < 10:
            trainer.step()
    assert scheduler.last_epoch == 4


def test_a_saved_round_goes_on(cluster):
    weights, _, trainer = build(cluster.address, "a", round_seconds=PATIENCE_S)
    with trainer:
        step(weights, trainer, 0)
        saved = trainer.state_dict()
    weights, scheduler, trainer = build(
        cluster.address, "a", round_seconds=PATIENCE_S, resume=saved
    )
    step(weights, trainer, 1)
    trainer.close(hand_in=True)
    assert (trainer.steps, scheduler.last_epoch, weights.tolist()) == (2, 2, [1, 1])


def test_the_trainer_of_hugging_face_is_refused(cluster):
    callbacks = pytest.importorskip("ferrule.torch.huggingface")
    with build(cluster.address, "a")[2] as trainer:
        with pytest.raises(ferrule.InvalidArgument, match="does not go with the Hugging Face"):
            callbacks.ElasticCallback(trainer)


def in_a_site(shard, master):
    with pytest.raises(ferrule.InvalidArgument, match="does not go with a site"):
        build(master, "a", site_group=dist.group.WORLD)


def test_a_site_of_several_shards_is_refused(cluster):
    assert cluster.run_torch(2, in_a_site, cluster.address) == [None, None]
