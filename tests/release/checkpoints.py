"""Small runs of two peers, which a release saves and every later one resumes.

The fixtures hold what these runs gave, so a run that has been recorded must never change.
"""

import copy

import torch
from torch import nn

from ferrule.torch import DiLoCo, GradientAveraging

PEERS = 2
SAVED_STEP = 6
LAST_STEP = 15

WRAPPERS = {
    "averaging": (GradientAveraging, {"max_grad_norm": 1.0, "sync_every": 4}),
    "diloco": (DiLoCo, {"inner_steps": 3}),
    "diloco_overlap": (DiLoCo, {"inner_steps": 3, "outer_momentum": 0.5, "overlap": True}),
}


def wave(phase, *shape):
    """In place of random numbers, which may differ between versions of PyTorch."""
    return (torch.arange(torch.Size(shape).numel()) * 1.7 + phase).sin().reshape(shape)


def train(kind, master, rank, saved=None):
    """Runs to the last step, from the start or from a checkpoint.

    Returns the checkpoint that it takes at the saved step, and the one at the end.
    """
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    for index, parameter in enumerate(model.parameters()):
        parameter.detach().copy_(wave(index, *parameter.shape))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=4, gamma=0.8)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    wrapper, options = WRAPPERS[kind]
    if saved is not None:
        saved = copy.deepcopy(saved)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        options = options | {"resume": saved["wrapper"]}

    def checkpoint():
        return copy.deepcopy({name: part.state_dict() for name, part in parts.items()})

    joining = {"min_peers": PEERS, "rank_key": rank, "port": 0}
    with wrapper(model, optimizer, master, scheduler=scheduler, **joining, **options) as trainer:
        parts["wrapper"] = trainer
        assert trainer.steps == (0 if saved is None else SAVED_STEP)
        while trainer.steps < LAST_STEP:
            if trainer.steps == SAVED_STEP:
                middle = checkpoint()
            inputs = wave(10 * trainer.steps + rank, 8, 4)
            trainer.zero_grad()
            (model(inputs) - inputs[:, :2] * inputs[:, 2:]).square().mean().backward()
            trainer.step()
    return middle, checkpoint()
