"""Founding, joining and leaving an elastic run, and what a loop may do meanwhile."""

import os
import signal
import socket
import threading

import pytest
import torch
from elastic_support import (
    METHODS,
    bits_of,
    draw,
    record_warnings,
    results_of,
    wait_for_newcomer,
    wrap,
)
from support import die, eventually
from torch import nn
from torch.utils.data import DataLoader

import ferrule
from ferrule.torch import ElasticSampler
from ferrule.torch._mean import Mean


def build(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3))
    return model, torch.optim.Adam(model.parameters(), 0.05)


def train(model, trainer, until):
    while trainer.steps < until:
        trainer.zero_grad()
        (model(draw(trainer.steps, 4, 3)) - 1).square().mean().backward()
        trainer.step()


def with_metrics(method, master, folder, is_late):
    model, inner = build()
    if is_late:
        eventually((folder / "invited").exists)
    counts = {}
    with wrap(method, model, inner, master) as trainer:
        group = trainer.communicator
        while (step := trainer.steps) < 7:
            if step == 2:
                wait_for_newcomer(trainer, folder / "invited")
            model(draw(step, 4, 3)).square().mean().backward()
            group.all_reduce(torch.ones(1), out=(before := torch.zeros(1)), on_peer_loss="retry")
            group.start.barrier(on_peer_loss="retry").wait()
            if is_late and not counts:
                with pytest.raises(ferrule.InvalidArgument, match=r"make it after `step\(\)`"):
                    group.broadcast(before)
            trainer.step()
            group.all_reduce(after := torch.ones(1), on_peer_loss="retry")
            counts[step] = before.item(), after.item()
    return counts, bits_of(model)


@pytest.mark.parametrize("method", METHODS)
def test_a_loop_reduces_metrics_before_and_after_step_while_a_peer_joins(cluster, tmp_path, method):
    member, joiner = results_of(
        [cluster.spawn(with_metrics, method, cluster.address, tmp_path, late) for late in (0, 1)]
    )
    together = {3: (1, 2), 4: (2, 2), 5: (2, 2), 6: (2, 2)}
    assert joiner == (together, member[1])
    assert member[0] == dict.fromkeys(range(3), (1, 1)) | together


def found_anew(method, master, steps, moment):
    """The peer that is ahead dies at that moment of bringing the other one level."""
    model, inner = build(steps)
    with wrap(method, model, inner, master, group=f"alone {steps}") as trainer:
        train(model, trainer, steps)
    saved, state = trainer.state_dict(), repr((model.state_dict(), inner.state_dict()))
    if moment is not None:
        owner, name, calls = moment
        call, seen = getattr(owner, name), []

        def strike(*arguments, **options):
            seen.append(1)
            return die() if len(seen) == calls else call(*arguments, **options)

        setattr(owner, name, strike)
    with wrap(method, model, inner, master, resume=saved, min_peers=2) as trainer:
        assert trainer.steps == steps and repr((model.state_dict(), inner.state_dict())) == state
        train(model, trainer, steps + 3)
    return True


OPERATIONS = ferrule.Communicator.__mro__[1]


@pytest.mark.parametrize(
    "moment",
    [(OPERATIONS, "broadcast", 2), (OPERATIONS, "send", 4), (ferrule.Communicator, "sync", 1)],
    ids=lambda moment: moment[1],
)
@pytest.mark.parametrize("method", ["averaging", "diloco"])
def test_a_lagging_founder_keeps_its_state_if_the_leader_dies(cluster, method, moment):
    leader = cluster.spawn(found_anew, method, cluster.address, 6, moment)
    laggard = cluster.spawn(found_anew, method, cluster.address, 3, None)
    assert results_of([leader, laggard]) == [None, True]


def download_cut_short(master, steps):
    """The leader is killed once it has sent part of a large model."""
    model = nn.ParameterList([torch.full((2**24,), float(steps))])
    if steps == 6:
        sync = ferrule.Communicator.sync

        def watch(group):
            while group.statistics().shared_memory_bytes < 2**22:
                pass
            die()

        def sync_and_die(group, *arguments, **options):
            threading.Thread(target=watch, args=(group,)).start()
            sync(group, *arguments, **options)

        ferrule.Communicator.sync = sync_and_die
    inner = torch.optim.SGD(model.parameters())
    with wrap("averaging", model, inner, master, resume={"steps": steps}, min_peers=2) as trainer:
        return trainer.steps, model[0].min().item(), model[0].max().item()


def test_a_download_that_is_cut_short_leaves_no_mixture(cluster):
    peers = [cluster.spawn(download_cut_short, cluster.address, steps) for steps in (6, 3)]
    assert results_of(peers) in ([None, (3, 3, 3)], [None, (6, 6, 6)])


def with_many_tensors(master, folder, is_late):
    model = nn.Linear(1, 1)
    for index in range(5000):
        model.register_buffer(f"buffer{index}", torch.tensor(0 if is_late else index))
    if is_late:
        eventually((folder / "invited").exists)
    with wrap("averaging", model, torch.optim.SGD(model.parameters()), master) as trainer:
        if not is_late:
            wait_for_newcomer(trainer, folder / "invited")
        while trainer.steps < 2:
            trainer.step()
    return [each.item() for each in model.buffers()]


def test_a_newcomer_gets_more_tensors_than_can_be_in_flight(cluster, tmp_path):
    peers = [cluster.spawn(with_many_tensors, cluster.address, tmp_path, each) for each in (0, 1)]
    assert results_of(peers) == [list(range(5000))] * 2


def leave_early(method, master, folder, is_leaving):
    model, inner = build()
    with wrap(method, model, inner, master, min_peers=2) as trainer:
        train(model, trainer, 4)
        if not is_leaving:
            eventually((folder / "gone").exists)
            train(model, trainer, 9)
    (folder / "gone").touch()
    return len(trainer.contributors)


@pytest.mark.parametrize("method", METHODS)
def test_close_does_not_wait_for_the_others_round(cluster, tmp_path, method):
    peers = [cluster.spawn(leave_early, method, cluster.address, tmp_path, each) for each in (0, 1)]
    assert results_of(peers) == [1, 2]


def with_a_stuck_transfer(master, folder, is_stuck):
    warnings = record_warnings()
    model, inner = build()
    trainer = wrap("overlap", model, inner, master, min_peers=2)
    start = bits_of(model)
    if is_stuck:
        send = Mean.start
        Mean.start = lambda *given: eventually((folder / "gone").exists) or send(*given)
    train(model, trainer, 3)
    trainer.close(None if is_stuck else 0.05)
    (folder / "gone").touch()
    return bits_of(model) == start, "without the last outer step" in warnings()[-1]


def test_close_gives_up_a_transfer_after_its_timeout(cluster, tmp_path):
    peers = [
        cluster.spawn(with_a_stuck_transfer, cluster.address, tmp_path, each) for each in (0, 1)
    ]
    assert results_of(peers) == [(True, True), (False, False)]


def close_after_a_freeze(method, master, freezes):
    warnings = record_warnings()
    torch.manual_seed(0)
    # A small mean commits early, so even an evicted peer might get it.
    model = nn.Sequential(nn.Linear(3, 2000), nn.Linear(2000, 3))
    inner = torch.optim.Adam(model.parameters())
    with wrap(method, model, inner, master, min_peers=2, peer_timeout=2) as trainer:
        start = bits_of(model)
        if freezes:
            send = Mean.start
            Mean.start = lambda *given: os.kill(os.getpid(), signal.SIGSTOP) or send(*given)
        train(model, trainer, 3)
    return bits_of(model) == start, any("without the last outer step" in w for w in warnings())


@pytest.mark.parametrize("method", ["overlap", "streaming"])
def test_an_evicted_peer_closes_without_its_last_mean(cluster, method):
    member, frozen = (
        cluster.spawn(close_after_a_freeze, method, cluster.address, each) for each in (0, 1)
    )
    assert member.result() == (False, False)
    os.kill(frozen.process.pid, signal.SIGCONT)
    assert frozen.result() == (True, True)


def turn_away(master, folder):
    model, inner = build()
    with wrap("averaging", model, inner, master, peer_timeout=1, transport="tcp") as trainer:
        wait_for_newcomer(trainer, folder / "invited")
        train(model, trainer, 2)
        eventually((folder / "told").exists)
        return trainer.communicator.count_waiting().waiting


def join_behind_a_wall(master, folder):
    eventually((folder / "invited").exists)
    with socket.create_server(("127.0.0.1", 0)) as wall:
        address = f"127.0.0.1:{wall.getsockname()[1]}"
        with pytest.raises(ferrule.OutcomeUnknown, match=f"cannot reach .*{address}"):
            wrap("averaging", *build(), master, peer_timeout=1, transport="tcp", advertise=address)
    (folder / "told").touch()


def test_a_joiner_that_cannot_be_reached_is_told_after_one_try(cluster, tmp_path):
    bodies = turn_away, join_behind_a_wall
    assert results_of([cluster.spawn(each, cluster.address, tmp_path) for each in bodies]) == [
        0,
        None,
    ]


@pytest.mark.parametrize("method", METHODS)
def test_founding_is_logged_and_can_be_refused(cluster, method):
    warnings = record_warnings()
    with pytest.raises(ferrule.NoState, match="no run to join"):
        wrap(method, *build(), cluster.address, group="refused", may_found=False)
    wrap(method, *build(), cluster.address, group="meant", may_found=True).close()
    assert not warnings()
    wrap(method, *build(), cluster.address, name="lone").close()
    assert warnings() == ["found no run to join, and founded one at step 0 with lone"]


def beside_a_founder(master, may_found):
    model, inner = build(may_found)
    start = bits_of(model)
    options = {"min_peers": 2, "may_found": may_found, "rank_key": int(may_found)}
    wrap("averaging", model, inner, master, **options).close()
    return bits_of(model) == start


def test_a_peer_that_may_not_found_takes_the_founders_model(cluster):
    peers = [cluster.spawn(beside_a_founder, cluster.address, each) for each in (False, True)]
    assert results_of(peers) == [False, True]


def with_own_rates(master, rank):
    warnings = record_warnings()
    model, inner = build()
    options = {"min_peers": 2, "rank_key": rank, "sync_every": 100, "may_found": True}
    with wrap("averaging", model, inner, master, **options) as trainer:
        for step in range(1, 4):
            trainer.param_groups[0].update(lr=0.1 / step + rank, betas=(0.5 + rank / 4, 0.9))
            train(model, trainer, step)
    return bits_of(model), warnings()


def test_peers_with_other_rates_follow_the_oldest(cluster):
    first, second = results_of(
        [cluster.spawn(with_own_rates, cluster.address, each) for each in (0, 1)]
    )
    assert (
        second == (first[0], ["this peer's lr is 1.05, so it uses the run's 0.05"]) and not first[1]
    )


def test_a_scheduler_that_is_stepped_twice_is_reported(cluster):
    warnings = record_warnings()
    model, inner = build()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.9)
    with wrap(
        "diloco", model, inner, cluster.address, scheduler=scheduler, may_found=True
    ) as trainer:
        train(model, trainer, 2)
        assert not warnings()
        scheduler.step()
        train(model, trainer, 4)
    assert "twice as fast" in warnings()[0] and "last 1 steps" in warnings()[1]


def test_methods_that_would_step_one_peer_alone_are_not_passed_on(cluster):
    class TwoPhases(torch.optim.SGD):
        def second_step(self):
            self.step()

        def eval(self):
            return "evaluating"

    model = build()[0]
    with wrap("averaging", model, TwoPhases(model.parameters()), cluster.address) as trainer:
        assert trainer.eval() == "evaluating"
        with pytest.raises(AttributeError, match="on this peer alone"):
            trainer.second_step()


def with_tables(master, ranks):
    """Each rank uses a table of its own, and a third that is sparse on rank 0 alone."""
    torch.manual_seed(0)
    model = nn.ModuleList(nn.Embedding(4, 2, sparse=True) for _ in range(3))
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1, initial_accumulator_value=1)
    if master:
        optimizer = wrap("averaging", model, optimizer, master, min_peers=2, sync_every=100)
    for step in range(4):
        optimizer.zero_grad()
        for rank in ranks:
            rows = torch.tensor([(step + rank) % 3])
            common = nn.functional.embedding(rows, model[2].weight, sparse=rank == 0)
            ((model[rank](rows) + common).square().sum() / len(ranks)).backward()
        optimizer.step()
    assert [each.weight.grad.is_sparse for each in model] == [True, True, False]
    return torch.cat([each.weight.detach() for each in model]).numpy()


def test_sparse_tables_that_only_some_peers_use(cluster):
    first, second = results_of(
        [cluster.spawn(with_tables, cluster.address, [each]) for each in (0, 1)]
    )
    assert first.tobytes() == second.tobytes()
    torch.testing.assert_close(first, with_tables(None, [0, 1]))


def sample(method, master, folder, name):
    """Peer b is killed at step 5, and c joins at step 9. They log what they step on."""
    model, inner = build()
    if name == "c":
        eventually((folder / "invited").exists)
    with (
        wrap(method, model, inner, master, min_peers=2) as trainer,
        (folder / name).open("w") as log,
    ):
        sampler = ElasticSampler(range(1000), trainer)
        loader = DataLoader(
            range(1000),
            batch_size={"a": 2, "b": 3, "c": 4}[name],
            sampler=sampler,
            num_workers=int(name == "a"),  # It draws ahead.
            multiprocessing_context="fork" if name == "a" else None,
        )
        for batch in loader:
            if (name, trainer.steps) == ("b", 5):
                die()
            if (name, trainer.steps) == ("a", 8):
                wait_for_newcomer(trainer, folder / "invited")
            train(model, trainer, trainer.steps + 1)
            if name != "b" or method == "averaging" or trainer.steps <= 3:
                print(*batch.tolist(), file=log, flush=True)
            if trainer.steps == 15:
                return True


@pytest.mark.parametrize("method", METHODS)
def test_no_sample_is_repeated_as_peers_come_and_go(cluster, tmp_path, method):
    peers = [cluster.spawn(sample, method, cluster.address, tmp_path, name) for name in "abc"]
    assert results_of(peers) == [True, None, True]
    used = [index for name in "abc" for index in (tmp_path / name).read_text().split()]
    assert len(set(used)) == len(used) == 2 * 15 + 3 * (5 if method == "averaging" else 3) + 4 * 6


def in_a_site(shard, master):
    with wrap("averaging", *build(), master, site_group=torch.distributed.group.WORLD) as trainer:
        return list(ElasticSampler(range(5), trainer, shuffle=False, epochs=1))


def test_the_shards_of_a_site_get_other_samples_and_end_together(cluster):
    assert cluster.run_torch(2, in_a_site, cluster.address) == [[0, 2], [1, 3]]


def two_passes(master):
    model, inner = build()
    with wrap("averaging", model, inner, master, min_peers=2) as trainer:
        used = []
        for index in ElasticSampler(range(10), trainer, seed=7, epochs=2):
            used.append(index)
            train(model, trainer, trainer.steps + 1)
        for options, reason in ({"epochs": 0}, "`epochs` is 0"), ({"seed": -1}, "`seed` is -1"):
            with pytest.raises(ferrule.InvalidArgument, match=reason):
                ElasticSampler(range(10), trainer, **options)
        with pytest.raises(ferrule.InvalidArgument, match="is empty"):
            ElasticSampler([], trainer)
        with pytest.raises(ferrule.InvalidArgument, match="is a Adam"):
            ElasticSampler(range(10), inner)
    return used


def test_steady_peers_cover_the_dataset_in_each_pass(cluster):
    first, second = results_of([cluster.spawn(two_passes, cluster.address) for _ in range(2)])
    passes = first[:5] + second[:5], first[5:] + second[5:]
    assert passes[0] != passes[1] and sorted(passes[0]) == sorted(passes[1]) == list(range(10))
