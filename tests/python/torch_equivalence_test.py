"""What trains alone trains the same way wrapped, or the constructor says why it cannot.

All peers see the same batches, so their mean is each one's own value. With an outer rate of 1 and
no momentum, DiLoCo must therefore end where the plain optimiser does, too. One peer founds the run
and leaves before its end. The other starts from other weights, joins, and finishes alone.
"""

import copy
import gc
import io
import logging
import re
import warnings

import pytest
import torch
from elastic_support import METHODS, results_of, wait_for_newcomer, wrap
from support import eventually
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from training_cases import CASES, Program

import ferrule

INVITED_AT, JOINS_AT, LEAVES_AT, STEPS = 2, 3, 9, 12
NEUTRAL = {"outer_lr": 1, "outer_momentum": 0}
VARIANTS = {
    "averaging": ("averaging", {}),
    "diloco": ("diloco", NEUTRAL),
    "overlap": ("overlap", NEUTRAL),
    "overlap, int8": ("overlap", NEUTRAL | {"quantize": "int8"}),
}


class Training:
    def __init__(self, name, peer, wrapping=None):
        self.program = program = Program(peer)
        CASES[name](program)
        self.inner = self.optimizer = program.optimizer(program.model)
        self.given = program.scheduler and program.scheduler(self.inner)
        if wrapping:
            program.is_wrapped = True
            self.optimizer = wrapping(
                program.model, self.inner, scheduler=self.given, scaler=program.scaler
            )
        self.own = program.loop_scheduler and program.loop_scheduler(self.optimizer)

    def step(self, number):
        self.program.step(self.optimizer, self.inner, number)
        if isinstance(self.given, ReduceLROnPlateau):
            self.given.step(1.0)
        elif scheduler := self.own or (not self.program.is_wrapped and self.given):
            scheduler.step()

    def weights(self):
        return [each.detach().clone() for each in self.program.model.parameters()]


def train_alone(name, steps):
    training = Training(name, 0)
    start = training.weights()
    for number in range(steps):
        training.step(number)
    return start, training


def compare(name, training, steps, is_quantized):
    start, alone = train_alone(name, steps)
    assert training.inner.param_groups[0]["lr"] == alone.inner.param_groups[0]["lr"]
    pairs = list(zip(start, alone.weights(), training.weights(), strict=True))
    furthest = max((end - first).abs().max().item() for first, end, _ in pairs if end.numel())
    tolerance = max(training.program.tolerance, furthest / 20 if is_quantized else 0)
    assert furthest > 3 * tolerance
    for first, expected, actual in pairs:
        has_moved = not torch.equal(first, expected)
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * has_moved)


def for_each_case(body, *arguments):
    logging.getLogger("ferrule").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    gc.freeze()  # Each search for schedulers would otherwise go through all of PyTorch's objects.
    for name in CASES:
        try:
            body(name, *arguments)
        except Exception as error:
            error.add_note(f"in the case {name}")
            raise
    return len(CASES)


def take_part(name, variant, master, folder, peer):
    method, options = VARIANTS[variant]
    if peer:
        eventually((folder / name).exists)
    options = options | {"master": master, "group": name, "may_found": not peer}
    training = Training(name, peer, lambda *given, **more: wrap(method, *given, **options, **more))
    with training.optimizer as trainer:
        assert trainer.steps == peer * JOINS_AT
        while trainer.steps < (STEPS if peer else LEAVES_AT):
            if trainer.steps == INVITED_AT:
                wait_for_newcomer(trainer, folder / name)
            training.step(trainer.steps)
    assert len(trainer.contributors) == 2 - peer
    compare(name, training, trainer.steps, "quantize" in options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_founder_and_a_joiner_train_as_the_plain_optimiser(cluster, tmp_path, variant):
    peers = [
        cluster.spawn(for_each_case, take_part, variant, cluster.address, tmp_path, peer)
        for peer in range(2)
    ]
    assert results_of(peers) == [len(CASES)] * 2


def resume_alone(name, method, master):
    if re.search("buffers_that|compiled|of_its_own", name):  # PyTorch cannot load these models.
        return

    def start(peer):
        options = {"master": master, "group": f"{name} {peer}", "may_found": True}
        training = Training(
            name, peer, lambda *given, **more: wrap(method, *given, **options, **more)
        )
        return training, [training.program.model, training.optimizer, training.own]

    (first, saved_parts), (second, loaded_parts) = start(0), start(1)
    for number in range(STEPS):
        if number == JOINS_AT + 2:
            for saved, loaded in zip(saved_parts, loaded_parts, strict=True):
                if saved is not None:
                    loaded.load_state_dict(copy.deepcopy(saved.state_dict()))
        for training in (first, second) if second.optimizer.steps else (first,):
            training.step(number)
    first.optimizer.close()
    second.optimizer.close()
    tolerance = 1e-5 if name == "kernels_of_each_peers_choice" else 0
    torch.testing.assert_close(second.weights(), first.weights(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("method", ["averaging", "overlap"])
def test_a_state_from_the_middle_of_a_round_resumes_exactly(cluster, method):
    peer = cluster.spawn(for_each_case, resume_alone, method, cluster.address)
    assert peer.result() == len(CASES)


def with_object_as_extra_state():
    model = nn.Linear(2, 2)
    model.register_state_dict_post_hook(lambda _, saved, *more: saved.update(lock=io.BytesIO()))
    return model


REFUSED = {
    "has no shape yet": lambda: nn.LazyLinear(2),
    "on meta": lambda: nn.Linear(2, 2, device="meta"),
    "sparse_coo": lambda: nn.ParameterList([torch.eye(2).to_sparse()]),
    "extra state / lock is a BytesIO": with_object_as_extra_state,
}


@pytest.mark.parametrize("method", METHODS)
def test_what_cannot_be_shared_is_refused_before_joining(method):
    for reason, make in REFUSED.items():
        model = make()
        with pytest.raises(ferrule.InvalidArgument, match=reason):
            wrap(method, model, torch.optim.SGD(model.parameters()), None)
    stranger = torch.optim.SGD([torch.ones(1)])
    with pytest.raises(ferrule.InvalidArgument, match="a parameter that the model lacks"):
        wrap(method, nn.Linear(2, 2), stranger, None)
