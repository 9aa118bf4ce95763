"""Saving an elastic optimiser, and going on from what was saved."""

import copy
import io

import pytest
import torch
from elastic_support import (
    FRUGAL_METHODS,
    METHODS,
    bits_of,
    draw,
    record_warnings,
    results_of,
    wait_for_newcomer,
    wrap,
)
from support import eventually
from torch import nn

import ferrule
from ferrule.torch import ElasticSampler

STEPS = 12
DATA = draw(0, 20, 3)


def build(seed, order=1):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    inner = torch.optim.Adam(list(model.parameters())[::order], 0.05)
    model.register_buffer("label", torch.zeros(()))
    return model, inner, torch.optim.lr_scheduler.ExponentialLR(inner, 0.9)


def train(model, trainer, until, after_step=lambda: None):
    samples = iter(ElasticSampler(DATA, trainer))
    while trainer.steps < until:
        inputs = DATA[[next(samples), next(samples)]]
        trainer.zero_grad()
        (model(inputs) - inputs).square().mean().backward()
        trainer.step()
        after_step()


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resume_at_each_step(method, master, rank):
    def run(name, parts, saved=None, after_step=lambda *_: None):
        model, inner, scheduler = parts
        options = {"scheduler": scheduler, "group": name, "min_peers": 2, "rank_key": rank}
        if saved is not None:
            model.load_state_dict(saved[0])
        if name.startswith("argument"):
            options["resume"] = saved[1]
        with wrap(method, model, inner, master, **options) as trainer:
            if name.startswith("method"):
                trainer.load_state_dict(saved[1])
            train(model, trainer, STEPS, lambda: after_step(model, trainer))
        return bits_of(model)

    checkpoints = []
    expected = run(
        "whole",
        build(0),
        after_step=lambda *parts: checkpoints.append(
            through_a_file([each.state_dict() for each in parts])
        ),
    )
    for step in range(3, 8):
        for way in ("argument", "method"):
            saved = copy.deepcopy(checkpoints[step - 1])
            assert run(f"{way} {step}", build(1, -1), saved) == expected, (way, step)
    return expected


@pytest.mark.parametrize("method", METHODS | FRUGAL_METHODS)
def test_two_peers_resume_bit_for_bit_at_any_step(cluster, method):
    first, second = results_of(
        [cluster.spawn(resume_at_each_step, method, cluster.address, rank) for rank in range(2)]
    )
    assert first == second


def roll_back(method, master, rank, who):
    model, inner, scheduler = build(0)
    options = {"scheduler": scheduler, "min_peers": 2, "rank_key": rank}
    with wrap(method, model, inner, master, **options) as trainer:
        train(model, trainer, 4)
        saved = through_a_file([model.state_dict(), trainer.state_dict()])
        train(model, trainer, 7)
        if rank in who:
            model.load_state_dict(saved[0])
            trainer.load_state_dict(saved[1])
        calls = []
        train(model, trainer, STEPS, lambda: calls.append(1))
    return bits_of(model), len(calls), inner.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("who", "calls"), [((0, 1), 8), ((0,), 5), ((1,), 5)], ids=["all", "first", "second"]
)
@pytest.mark.parametrize("method", METHODS)
def test_the_run_goes_back_only_if_all_members_do(cluster, method, who, calls):
    first, second = results_of(
        [cluster.spawn(roll_back, method, cluster.address, rank, who) for rank in range(2)]
    )
    assert first == second and first[1:] == (calls, pytest.approx(0.05 * 0.9**STEPS))


@pytest.mark.parametrize("who", [(0, 1), (0,), (1,)], ids=["all", "first", "second"])
def test_a_streaming_run_goes_back_only_if_all_members_do(cluster, who):
    results = results_of(
        [cluster.spawn(roll_back, "streaming", cluster.address, rank, who) for rank in range(2)]
    )
    bits, calls, rates = zip(*results, strict=True)
    assert bits[0] == bits[1] and rates == pytest.approx([0.05 * 0.9**STEPS] * 2)
    assert min(calls) == (8 if len(who) == 2 else 5)


def reload_while_streaming(master, rank, who, nudge):
    """At step 7 a fragment is in flight, whose mean is due at the next."""
    model, inner, _ = build(0)
    options = {"min_peers": 2, "rank_key": rank, "group": f"{who} {nudge}"}
    with wrap("streaming", model, inner, master, **options) as trainer:
        train(model, trainer, 7)
        saved = through_a_file(trainer.state_dict())
        saved["outer_weights"] += nudge
        if rank in who:
            trainer.load_state_dict(saved)
        train(model, trainer, 18)
    return bits_of(model)


def test_a_streaming_member_that_loads_a_state_of_the_same_step_stays_level(cluster):
    def ends(*arguments):
        peers = [
            cluster.spawn(reload_while_streaming, cluster.address, n, *arguments) for n in (0, 1)
        ]
        return set(results_of(peers))

    assert ends((), 0) == ends((1,), 0) == ends((0, 1), 0) and len(ends((1,), 1)) == 1


def test_a_change_under_way_is_refused_by_a_method_that_cannot_send_it(cluster):
    model, inner, _ = build(0)
    with wrap("overlap", model, inner, cluster.address) as trainer:
        train(model, trainer, 4)
        with pytest.raises(ferrule.InvalidArgument, match="only `overlap=True` can send"):
            wrap("diloco", *build(0)[:2], cluster.address, resume=trainer.state_dict())


def restart_beside_a_live_run(method, master, folder, is_restarted):
    warnings = record_warnings()
    model, inner, scheduler = build(is_restarted)
    if is_restarted:
        eventually((folder / "invited").exists)
    with wrap(method, model, inner, master, scheduler=scheduler) as trainer:
        if is_restarted:
            saved = torch.load(folder / "old.pt")
            model.load_state_dict(saved[0])
            trainer.load_state_dict(saved[1])
            assert trainer.steps == 6 and "ignores a saved state" in warnings()[0]
        else:
            train(model, trainer, 2)
            torch.save([model.state_dict(), trainer.state_dict()], folder / "old.pt")
            train(model, trainer, 5)
            model.label.fill_(1)
            wait_for_newcomer(trainer, folder / "invited")
        train(model, trainer, 7)
        if method == "averaging":  # The newcomer's first gradient was that of the old weights.
            assert len(trainer.contributors) == 1 and model.label == 1
        train(model, trainer, STEPS)
    return bits_of(model), len(trainer.contributors)


@pytest.mark.parametrize("method", METHODS)
def test_a_live_run_wins_over_the_checkpoint_that_a_joiner_loads(cluster, tmp_path, method):
    member, joiner = results_of(
        [
            cluster.spawn(restart_beside_a_live_run, method, cluster.address, tmp_path, each)
            for each in range(2)
        ]
    )
    assert member == joiner and member[1] == 2


@pytest.mark.parametrize("method", METHODS)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(cluster, method):
    model, inner, _ = build(0)
    with wrap(method, model, inner, cluster.address) as trainer:
        train(model, trainer, 2)
        old = copy.deepcopy(trainer.state_dict())
        train(model, trainer, 4)
        before, notes = (bits_of(model), trainer.steps, repr(inner.state_dict())), old["ferrule"]
        of_other_kind = {"steps": 1} | ({"outer_weights": 0} if method == "averaging" else {})
        misfits = {
            "no `state_dict` of": of_other_kind,
            "has version 3": old | {"ferrule": notes | {"version": 3}},
            'saved state has the parameter "0.a"': old | {"ferrule": notes | {"names": ["0.a"]}},
            "other groups": old | {"param_groups": old["param_groups"] * 2},
        }
        if method != "averaging":
            misfits["another size"] = old | {"outer_momentum": torch.zeros(3)}
        for reason, saved in misfits.items():
            with pytest.raises(ferrule.InvalidArgument, match=reason):
                trainer.load_state_dict(saved)
        with pytest.raises(ferrule.InvalidArgument, match="cannot take more parameters"):
            trainer.add_param_group({"params": [torch.ones(1)]})
        assert (bits_of(model), trainer.steps, repr(inner.state_dict())) == before
        train(model, trainer, 5)


def test_the_state_of_a_plain_optimiser_loads(cluster):
    model, plain, _ = build(0)
    model(DATA).sum().backward()
    plain.step()
    model, inner, _ = build(0)
    with wrap("diloco", model, inner, cluster.address) as trainer:
        trainer.load_state_dict(plain.state_dict())
        torch.testing.assert_close(trainer.state_dict()["state"], plain.state_dict()["state"])


def test_resume_keeps_an_optimiser_that_the_program_has_loaded(cluster):
    model, inner, _ = build(0)
    with wrap("averaging", model, inner, cluster.address, group="first") as trainer:
        train(model, trainer, 2)
    inner.param_groups[0]["lr"], saved = 0.001, copy.deepcopy(trainer.state_dict())
    saved["param_groups"][0]["lr"] = 0.05
    with wrap("averaging", model, inner, cluster.address, resume=saved) as trainer:
        assert (trainer.steps, trainer.param_groups[0]["lr"]) == (2, 0.001)


def test_resume_loads_an_optimiser_that_is_born_with_state(cluster):
    def start(**options):
        model = build(0)[0]
        inner = torch.optim.Adagrad(model.parameters())
        return model, wrap("averaging", model, inner, cluster.address, **options)

    model, first = start(group="first")
    with first:
        train(model, first, 2)
    with start(resume=first.state_dict())[1] as second:
        torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"])


def test_a_state_takes_the_type_of_a_model_that_has_another(cluster):
    model, inner, _ = build(0)
    with wrap("diloco", model, inner, cluster.address, group="first") as trainer:
        train(model, trainer, 2)
    model, inner, _ = build(0)
    wrap("diloco", model.bfloat16(), inner, cluster.address, resume=trainer.state_dict()).close()
    assert {each["exp_avg"].dtype for each in inner.state.values()} == {torch.bfloat16}


def with_a_place_further_on(master, folder, is_late):
    model, inner, _ = build(0)
    with wrap("averaging", model, inner, master, group=f"before {is_late}") as trainer:
        train(model, trainer, 50 * is_late)
    if is_late:
        eventually((folder / "invited").exists)
    with wrap("averaging", model, inner, master, resume=trainer.state_dict()) as trainer:
        if not is_late:
            wait_for_newcomer(trainer, folder / "invited")
        train(model, trainer, 3)
    return trainer.state_dict()["ferrule"]["samples"]


def test_a_newcomers_checkpoint_does_not_move_the_runs_sampler(cluster, tmp_path):
    peers = [
        cluster.spawn(with_a_place_further_on, cluster.address, tmp_path, each) for each in (0, 1)
    ]
    assert results_of(peers) == [12, 12]


def test_version_1_opens_with_complex_and_wide_weights_in_the_optimisers_order(cluster):
    model = nn.ParameterList([torch.zeros(2, dtype=torch.cfloat), torch.zeros(1).double()])
    inner = torch.optim.SGD([model[1], model[0]])
    flat = torch.tensor([1.0, 2.0, 3.0])
    saved = {"steps": 4, "outer_weights": flat, "outer_momentum": -flat}
    with wrap("diloco", model, inner, cluster.address, resume=saved) as trainer:
        assert (trainer.steps, model[0].tolist(), model[1].tolist()) == (4, [2, 3], [1])
        assert trainer.state_dict()["outer_momentum"].tolist() == [-1, -2, 0, -3, 0]
