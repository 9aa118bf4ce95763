"""Streaming, sparse and weighted DiLoCo, against one process that works out what they must give."""

import pytest
import torch
import torch.distributed as dist
from elastic_support import ALL_METHODS, FRUGAL_METHODS, draw, results_of, wrap
from support import die, eventually
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ferrule
from ferrule.torch import DiLoCo
from ferrule.torch._mean import Mean

SIZE, RATE, ROUND, STEPS = 4096, 0.1, 6, 24


def gradient_of(weights, rank, step):
    return weights - draw(rank, 3, SIZE) - draw(100 + 2 * step + rank, 3, SIZE) / 4


def weight_of(rank, step):
    return 1 + 8 * rank + step % 2


def descend(master, rank, options, until=STEPS, **closing):
    model = nn.ParameterList(torch.zeros(SIZE) for _ in range(3))
    inner = torch.optim.SGD(model.parameters(), RATE)
    options = {"inner_steps": ROUND, "min_peers": 2, "rank_key": rank, "port": 0} | options
    trainer = DiLoCo(model, inner, master, **options)
    while (step := trainer.steps) < until:
        gradients = gradient_of(torch.stack(list(model)).detach(), rank, step)
        for parameter, gradient in zip(model, gradients, strict=True):
            parameter.grad = gradient
        trainer.step(weight=weight_of(rank, step))
    trainer.close(**closing)
    return torch.stack(list(model)).detach().numpy()


def replay(turns, delay=0, lr=0.7, decay=0.9, send=lambda rank, rows, change: change, last=STEPS):
    """`turns` has the rows that are sent after each step of a round. Rank 1 stops at `last`."""
    outer, momentum = torch.zeros(2, 3, SIZE)
    own, work, due = torch.zeros(2, 3, SIZE), torch.zeros(2, 3, 1), {}
    for step in range(STEPS + delay):
        for rank in range(2 if step < last else 1) if step < STEPS else ():
            own[rank] -= RATE * gradient_of(own[rank], rank, step)
            work[rank] += weight_of(rank, step)
        if step < STEPS and (rows := turns.get((step + 1) % ROUND)):
            sent = (send(n, rows, work[n, rows] * (outer - own[n])[rows]) for n in range(2))
            due[step + delay] = rows, sum(sent) / work[:, rows].sum(0)
            work[:, rows] = 0
        if step in due:
            rows, mean = due[step]
            momentum[rows] = decay * momentum[rows] + mean
            outer[rows] -= lr * (decay * momentum[rows] + mean)
            own[:, rows] = (own[:, rows] + 3 * outer[rows]) / 4 if delay else outer[rows]
    return outer


WHOLE, IN_TURNS = {0: slice(0, 3)}, {2: slice(0, 1), 4: slice(1, 2), 0: slice(2, 3)}


def run_both(cluster, options):
    first, second = results_of(
        [cluster.spawn(descend, cluster.address, n, options) for n in (0, 1)]
    )
    assert first.tobytes() == second.tobytes()
    return torch.from_numpy(first)


def test_a_change_counts_by_the_weights_of_its_steps(cluster):
    torch.testing.assert_close(run_both(cluster, {}), replay(WHOLE))


@pytest.mark.parametrize("delay", [0, 1])
def test_fragments_take_turns_and_arrive_after_the_delay(cluster, delay):
    actual = run_both(cluster, {"fragments": 3, "delay": delay})
    torch.testing.assert_close(actual, replay(IN_TURNS, delay))


@pytest.mark.parametrize("fragments", [{}, {"fragments": 3, "delay": 1}], ids=str)
def test_top_k_sends_the_largest_of_the_change_and_of_what_it_has_held_back(cluster, fragments):
    held = torch.zeros(2, 3, SIZE)

    def send(rank, rows, change):
        owed = 0.95 * held[rank, rows] + change
        kept = owed * (owed.abs() >= owed.abs().topk(512).values[:, -1:])
        held[rank, rows] = owed - kept
        return kept

    options = {"top_k": 1 / 8, "value_bits": 8, "outer_lr": 1, "outer_momentum": 0} | fragments
    expected = replay(IN_TURNS if fragments else WHOLE, len(fragments) // 2, 1, 0, send)
    # The rounding to 8 bits changes which of two close values is sent first.
    errors = (run_both(cluster, options) - expected).abs()
    assert (errors > 0.02).float().mean() < 0.01 < (expected - replay(WHOLE, 0, 1, 0)).abs().mean()


def test_error_feedback_keeps_the_errors_of_a_codec_from_adding_up(cluster):
    def error_with(**options):
        options |= {"group": str(len(options))}
        options |= {"quantize": "int4", "outer_lr": 1, "outer_momentum": 0, "inner_steps": 1}
        peers = [cluster.spawn(drift, cluster.address, options) for _ in range(2)]
        return max(results_of(peers))

    assert error_with(error_feedback=True) < error_with() / 10


def drift(master, options):
    model = nn.ParameterList([torch.zeros(SIZE)])
    inner = torch.optim.SGD(model.parameters(), 1)
    with DiLoCo(model, inner, master, min_peers=2, port=0, **options) as run:
        while run.steps < 50:
            model[0].grad = draw(0, SIZE)
            run.step()
    return (model[0] + 50 * draw(0, SIZE)).abs().max().item()


@pytest.mark.parametrize("fragments", [{}, {"fragments": 3, "delay": 1}], ids=str)
def test_a_peer_that_leaves_hands_in_its_unfinished_round(cluster, fragments):
    stays = cluster.spawn(descend, cluster.address, 0, fragments)
    leaves = cluster.spawn(hand_in_early, cluster.address, fragments)
    expected = replay(IN_TURNS, 1, last=9) if fragments else replay(WHOLE, last=9)
    torch.testing.assert_close(torch.from_numpy(results_of([stays, leaves])[0]), expected)


def hand_in_early(master, options):
    return descend(master, 1, options, until=9, hand_in=True)


def with_a_short_last_round(master, fragments):
    model = nn.ParameterList([torch.zeros(SIZE)])
    inner = torch.optim.SGD(model.parameters(), 0.01)
    trainer = DiLoCo(model, inner, master, top_k=0.03, port=0, **fragments)
    while trainer.steps < 301:
        model[0].grad = model[0].detach() - draw(0, SIZE)
        trainer.step()
    trainer.close(hand_in=True)
    return model[0].abs().max().item()


@pytest.mark.parametrize("fragments", [{}, {"fragments": 2}], ids=str)
def test_a_short_round_does_not_blow_up_what_was_held_back(cluster, fragments):
    assert with_a_short_last_round(cluster.address, fragments) < 5 * draw(0, SIZE).abs().max()


def hand_in_to_nobody(master, folder, is_leaving):
    model = nn.Linear(2, 2)
    trainer = wrap("diloco", model, torch.optim.SGD(model.parameters()), master, min_peers=2)
    trainer.step()
    if is_leaving:
        trainer.close(0.05, hand_in=True)
        return (folder / "gone").touch()
    eventually((folder / "gone").exists)
    trainer.communicator.barrier(on_peer_loss="retry")
    with pytest.raises(ferrule.InvalidArgument, match="`hand_in` does not go with a loop"):
        trainer.close(hand_in=True)
    while trainer.steps < 3:
        trainer.step()
    return len(trainer.contributors)


def test_handing_in_ends_at_its_timeout(cluster, tmp_path):
    peers = [cluster.spawn(hand_in_to_nobody, cluster.address, tmp_path, each) for each in (0, 1)]
    assert results_of(peers) == [1, None]


def start_and_die(*given, start=Mean.start):
    start(*given)
    die()


def under_churn(shard, method, master, folder, name):
    """Peer b dies while its change is on its way, and c joins when a is alone."""
    torch.manual_seed(ord(name))
    model = nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 300), nn.Linear(300, 1))
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    inner, losses = torch.optim.SGD(model.parameters(), 0.002), []
    options = {"name": name, "min_peers": 2, "outer_lr": 0.7, "outer_momentum": 0.5}
    with wrap(method, model, inner, master, **options) as trainer:
        if name == "c" and shard == 0:
            (folder / f"last-{(trainer.steps // 6 + 10) * 6}").touch()
        while all(trainer.steps < int(each.name[5:]) for each in folder.glob("last-*")):
            if name == "b" and shard == 0 and trainer.steps >= 8:
                Mean.start = start_and_die
            if [peer.name for peer in trainer.contributors] == ["a"] and trainer.steps > 20:
                (folder / "alone").touch()
            inputs = draw(len(losses) + 1000 * ord(name), 32, 8)
            trainer.zero_grad()
            loss = (model(inputs) - inputs.mean(1, keepdim=True)).square().mean()
            loss.backward()
            trainer.step()
            losses.append(loss.item())
    whole = (getattr(each, "full_tensor", each.detach)().detach() for each in model.parameters())
    names = sorted(peer.name for peer in trainer.contributors)
    return b"".join(each.numpy().tobytes() for each in whole), names, losses[0] / losses[-1]


@pytest.mark.parametrize("method", [*FRUGAL_METHODS, "timed"])
def test_a_peer_dies_and_another_joins(cluster, tmp_path, method):
    a, b = (cluster.spawn(under_churn, 0, method, cluster.address, tmp_path, n) for n in "ab")
    assert b.result() is None
    eventually((tmp_path / "alone").exists)
    c = cluster.spawn(under_churn, 0, method, cluster.address, tmp_path, "c")
    member, newcomer = results_of([a, c])
    assert member[0] == newcomer[0] and member[2] > 3
    assert method == "timed" or member[1] == ["a", "c"]


def test_sharded_sites_stream_through_a_death_and_a_join(cluster, tmp_path):
    arguments = "sparse_streaming", cluster.address, tmp_path
    a, _ = (cluster.spawn_torch(2, under_churn, *arguments, name) for name in "ab")
    eventually((tmp_path / "alone").exists)
    c = cluster.spawn_torch(2, under_churn, *arguments, "c")
    member, _, newcomer, _ = results_of(a + c)
    assert member[:2] == (newcomer[0], ["a", "c"]) and member[2] > 3


REFUSED = {
    "`overlap` does not go with `fragments`: streaming": {"overlap": True, "fragments": 2},
    "`overlap` does not go with `top_k`": {"overlap": True, "top_k": 0.1},
    "`fragments` does not go with `round_seconds`": {"fragments": 2, "round_seconds": 1},
    "`inner_steps` does not go with `round_seconds`": {"inner_steps": 100, "round_seconds": 1},
    "`quantize` does not go with `top_k`": {"quantize": " INT8", "top_k": 0.1},
    "`top_k` is 3, and not the share": {"top_k": 3},
    "`value_bits` is 1,": {"top_k": 0.1, "value_bits": 1},
    "`value_bits` needs `top_k`": {"value_bits": 4},
    "`error_feedback` needs a codec": {"error_feedback": True},
    "`fragments` is 0,": {"fragments": 0},
    "only 2 steps for their turns": {"fragments": 3, "inner_steps": 2},
    "`delay` is 34, and not a whole number from 0 to 33": {"fragments": 3, "delay": 34},
    "`round_seconds` is 0,": {"round_seconds": 0},
    "`round_seconds` is nan,": {"round_seconds": float("nan")},
    "`grace_seconds` needs `round_seconds`": {"grace_seconds": 1},
}


def test_settings_that_do_not_go_together_are_refused_before_joining():
    model = nn.Linear(2, 2)
    for reason, options in REFUSED.items():
        with pytest.raises(ferrule.InvalidArgument, match=reason):
            DiLoCo(model, torch.optim.SGD(model.parameters()), None, **options)


@pytest.mark.parametrize("method", ALL_METHODS)
def test_a_bad_weight_is_refused_and_the_peer_stays(cluster, method):
    model = nn.Linear(2, 2)
    with wrap(method, model, torch.optim.SGD(model.parameters()), cluster.address) as trainer:
        for weight in -1, float("nan"), "many", torch.ones(2):
            with pytest.raises(ferrule.InvalidArgument, match="`weight` is"):
                trainer.step(weight=weight)
        while not trainer.steps:
            trainer.step(weight=torch.tensor(3))


def test_a_wrapper_that_is_dropped_leaves_the_run(cluster):
    model = nn.Linear(2, 2)
    wrap("timed", model, torch.optim.SGD(model.parameters()), cluster.address).step()
    eventually(lambda: cluster.master.peers == 0)
