"""Things that real models, optimisers and loops do, one to a case.

A case is a function that changes a plain `Program`. It is called with the peer's number, and peers
may differ in it as real ones do.
"""

import collections
import math

import numpy as np
import torch
from elastic_support import draw
from torch import nn, optim
from torch.optim import lr_scheduler as schedules
from torch.utils.checkpoint import checkpoint

CASES = {}


class Program:
    """With `scheduler` the wrapper is given it, and with `loop_scheduler` the loop makes it."""

    def __init__(self, peer):
        torch.manual_seed(peer)
        self.peer = peer
        self.model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))
        self.optimizer = lambda model: optim.AdamW(model.parameters(), 0.02, eps=1e-3)
        self.loss = lambda model, inputs, step: (model(inputs) - inputs).abs().square().mean()
        self.scheduler = self.loop_scheduler = self.scaler = None
        self.dtype, self.tolerance = torch.float32, 2e-6
        self.is_wrapped = False

    def backward(self, step):
        loss = self.loss(self.model, draw(step, 6, 4).to(self.dtype), step)
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        return loss

    def step(self, optimizer, inner, step):
        optimizer.zero_grad()
        self.backward(step)
        optimizer.step()


def case(function):
    CASES[function.__name__] = function
    return function


def with_attributes(name, **attributes):
    CASES[name] = lambda program: vars(program).update(attributes)


def with_extra(program, term, **parts):
    """Gives the model further parts, and the loss a term of them."""
    body, plain = program.model, program.loss
    program.model = nn.Module()
    for name, part in ({"body": body} | parts).items():
        setattr(program.model, name, part)
    program.loss = lambda model, inputs, step: plain(model.body, inputs, step) + term(model, step)


# Optimisers.

for name, options in {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "eps": 1e-3},
    "Adagrad": {"eps": 1e-3},
    "Adafactor": {},
    "ASGD": {},
    "NAdam": {"eps": 1e-3},
    "RMSprop": {"centered": True, "momentum": 0.5, "eps": 1e-2},
    "Rprop": {},
}.items():
    with_attributes(
        name,
        optimizer=lambda model, name=name, options=options: getattr(optim, name)(
            model.parameters(), 0.01, **options
        ),
    )


@case
def muon_on_the_matrices(program):
    program.optimizer = lambda model: optim.Muon([model[0].weight, model[2].weight], 0.01)
    program.tolerance = 2e-3  # It computes in bfloat16.


@case
def kernels_of_each_peers_choice(program):
    choice = {"fused": True} if program.peer else {"foreach": True}
    program.optimizer = lambda model: optim.Adam(model.parameters(), 0.02, eps=1e-3, **choice)


@case
def groups_in_each_peers_order(program):
    def make(model):
        named = list(model.named_parameters())[:: -1 if program.peer else 1]
        weights, biases = ([each for each in named if kind in each[0]] for kind in ("wei", "bias"))
        return optim.Adam([{"params": weights}, {"params": biases, "lr": 0.1}], 0.02, eps=1e-3)

    program.model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    program.optimizer = make


@case
def rate_in_a_tensor(program):
    program.optimizer = lambda model: optim.Adam(model.parameters(), torch.tensor(0.02), eps=1e-3)
    program.scheduler = lambda inner: schedules.StepLR(inner, 2, 0.7)


class Elaborate(optim.Optimizer):
    """It keeps state in all the places that published optimisers use."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "scale": 1.0})
        self.calls = 0

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.calls = saved["calls"]

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        self.state["total"] = {"norm": self.state["total"].get("norm", np.float64(0)) + 1}
        [group] = self.param_groups
        group["scale"] *= 0.95
        for parameter in group["params"]:
            state = self.state[parameter]
            state.setdefault("mode", "plain")
            state["count"] = state.get("count", torch.tensor(0)) + 1
            state["wide"] = state.get("wide", 0) * 0.5 + parameter.grad.double()
            state["past"] = [*state.get("past", [])[-1:], {"gradient": parameter.grad.clone()}]
            assert (state["mode"], state["count"].dtype) == ("plain", torch.int64)
            direction = state["wide"] + state["past"][0]["gradient"] / state["count"]
            rate = (
                group["lr"] * group["scale"] * (1 + 1 / (self.calls + self.state["total"]["norm"]))
            )
            parameter.sub_(rate * direction)


with_attributes("state_in_odd_places", optimizer=lambda model: Elaborate(model.parameters()))


# Schedulers, given to the wrapper or made by the loop.

for name, make in {
    "cosine": lambda each: schedules.CosineAnnealingLR(each, 15),
    "lambda": lambda each: schedules.LambdaLR(each, lambda step: np.float64(1) / (1 + step)),
    "one_cycle": lambda each: schedules.OneCycleLR(each, 0.05, total_steps=20),
    "warm_up_then_steps": lambda each: schedules.SequentialLR(
        each, [schedules.LinearLR(each, total_iters=4), schedules.MultiStepLR(each, [3, 6])], [4]
    ),
}.items():
    with_attributes(f"given_{name}", scheduler=make)
    with_attributes(f"loops_{name}", loop_scheduler=make)

with_attributes("plateau", scheduler=lambda each: schedules.ReduceLROnPlateau(each, patience=3))


# Models.

for dtype, tolerance in {torch.float64: 1e-13, torch.bfloat16: 2e-2, torch.complex64: 2e-6}.items():

    def of_type(program, dtype=dtype, tolerance=tolerance):
        program.model = nn.Sequential(nn.Linear(4, 5, dtype=dtype), nn.Linear(5, 4, dtype=dtype))
        program.dtype, program.tolerance = dtype, tolerance

    CASES[str(dtype)] = of_type


@case
def mixed_types_and_odd_shapes(program):
    parts = {
        "wide": nn.Parameter(torch.randn(3, dtype=torch.float64)),
        "scalar": nn.Parameter(torch.randn(())),
        "empty": nn.Parameter(torch.randn(0, 2)),
        "transposed": nn.Parameter(torch.randn(2, 3).T),
        "whole": nn.Parameter(torch.randint(2**40, (2,)), requires_grad=False),
    }
    with_extra(
        program,
        lambda model, _: sum(each.square().sum() for each in list(model.parameters(False))[:4]),
        **parts,
    )


@case
def convolution_and_batch_norm(program):
    layers = nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2)
    program.model = nn.Sequential(*layers, nn.Flatten()).to(memory_format=torch.channels_last)


@case
def tied_weights(program):
    program.model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    program.model[2].weight = program.model[0].weight


@case
def weights_at_odd_addresses(program):
    for parameter in program.model.parameters():
        memory = torch.frombuffer(bytearray(parameter.nbytes + 1), dtype=torch.float32, offset=1)
        parameter.data = memory.view(parameter.shape).copy_(parameter.data)


@case
def buffers_that_share_memory(program):
    program.model.register_buffer("view", program.model[0].weight.data[1])
    program.model.register_buffer("everywhere", torch.randn(1).expand(3))
    program.model.register_buffer("mask", torch.randn(3) > 0)


@case
def frozen_layer_that_thaws(program):
    program.model[0].requires_grad_(False)
    plain = program.loss

    def loss(model, inputs, step):
        model[0].weight.requires_grad_(step >= 7)
        return plain(model, inputs, step)

    program.loss = loss


@case
def expert_that_is_rarely_used(program):
    parts = {"expert": nn.Parameter(torch.randn(3)), "never": nn.Parameter(torch.randn(3))}
    with_extra(program, lambda model, step: 0 if step % 5 else model.expert.square().sum(), **parts)


for name, make in {
    "SparseAdam": lambda model: optim.SparseAdam(model.parameters(), 0.05, eps=1e-3),
    "SGD": lambda model: optim.SGD(model.parameters(), 0.05, momentum=0.5),
    "Adagrad": lambda model: optim.Adagrad(model.parameters(), 0.05, eps=1e-3),
}.items():

    def sparse(program, make=make):
        def loss(tables, inputs, step):
            rows = tables[step % 4 // 3](torch.tensor([step % 5, step % 5, 2 * step % 5]))
            return (rows[:2] - inputs[:2]).square().mean()  # The last row's gradient is 0.

        program.model = nn.ModuleList(nn.Embedding(6, 4, sparse=True) for _ in range(2))
        program.optimizer, program.loss = make, loss

    CASES[f"sparse_{name}"] = sparse


class Remembering(nn.Module):
    """Its state has other sizes, and other parts, once it has run."""

    def __init__(self):
        super().__init__()
        self.notes = {"calls": 0, "recent": collections.deque(maxlen=2), "table": np.zeros(2)}
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("first", None)
        self.register_buffer("graph", torch.randn(2, 2).to_sparse())

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes

    def forward(self, inputs):
        if self.first is None:
            self.first = inputs.detach().clone()
            self.register_buffer("late", inputs.detach().mean())
            self.seen = torch.ones(3)
            self.notes["calls"] = 2
            self.notes["recent"].append(torch.ones(1))
            self.notes["table"] += 0.25
        offset = self.notes["table"][0] + self.notes["recent"][0] + self.graph.sum() + self.late
        return inputs * self.seen.sum() / self.notes["calls"] + self.first + offset


@case
def extra_state_and_buffers_that_grow(program):
    program.model.insert(0, Remembering())


class SavingAdapters(nn.Sequential):
    def state_dict(self):
        return {"2.weight": self[2].weight}


@case
def model_with_a_state_dict_of_its_own(program):
    program.model = SavingAdapters(*program.model)


@case
def parametrised_weights(program):
    nn.utils.parametrizations.weight_norm(program.model[0])


@case
def compiled_on_one_peer(program):
    if program.peer:  # This is the wrapper of `torch.compile`, without the time that it takes.
        program.model[0] = nn.Sequential(collections.OrderedDict(_orig_mod=program.model[0]))


@case
def activation_checkpoints(program):
    def loss(model, inputs, step):
        return (checkpoint(model, inputs, use_reentrant=False) - inputs).square().mean()

    program.loss = loss


# Loops.


def loop(function):
    def change(program):
        program.step = lambda *arguments: function(program, *arguments)
        if "scaler" in function.__name__:
            program.scaler = torch.amp.GradScaler("cpu", growth_interval=4)
            plain = program.loss
            overflow = collections.defaultdict(lambda: 1, {1: math.inf, 7: math.inf})
            program.loss = lambda model, inputs, step: plain(model, inputs, step) * overflow[step]

    CASES[function.__name__] = change


@loop
def accumulating_and_clipping(program, optimizer, inner, step):
    for part in range(3):
        program.backward(10 * step + part)
    nn.utils.clip_grad_norm_(program.model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)


@loop
def rate_set_by_hand(program, optimizer, inner, step):
    optimizer.param_groups[0]["lr"] = 0.05 / (1 + step)
    Program.step(program, optimizer, inner, step)


@loop
def hook_on_the_step(program, optimizer, inner, step):
    def halve(*_):
        program.model[0].bias.data.mul_(0.5)

    with optimizer.register_step_post_hook(halve):
        Program.step(program, optimizer, inner, step)


@loop
def closure(program, optimizer, inner, step):
    losses = []

    def evaluate():
        optimizer.zero_grad()
        losses.append(program.backward(step))
        return losses[-1]

    assert optimizer.step(evaluate) is losses[0]


@case
def line_search(program):
    CASES["closure"](program)
    CASES["torch.float64"](program)
    program.optimizer = lambda model: optim.LBFGS(
        model.parameters(), 0.1, max_iter=2, history_size=3, line_search_fn="strong_wolfe"
    )
    program.tolerance = 1e-7


@loop
def scaler_stepped_by_the_loop(program, optimizer, inner, step):
    optimizer.zero_grad()
    program.backward(step)
    if step % 2:
        program.scaler.unscale_(optimizer)
        nn.utils.clip_grad_value_(program.model.parameters(), 0.1)
    program.scaler.step(optimizer)
    program.scaler.update()


@loop
def scaler_stepped_by_the_wrapper(program, optimizer, inner, step):
    optimizer.zero_grad()
    program.backward(step)
    if step % 3:
        program.scaler.unscale_(inner if step % 3 == 1 else optimizer)
        nn.utils.clip_grad_value_(program.model.parameters(), 0.1)  # This makes infinity finite.
    if program.is_wrapped:
        optimizer.step()
    else:
        program.scaler.step(optimizer)
        program.scaler.update()
