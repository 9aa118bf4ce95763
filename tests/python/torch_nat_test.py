"""An ordinary training loop on its defaults, with peers behind the NAT routers of the lab."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lab import Lab, wait_until
from lab_support import PROGRAMS

from ferrule.torch import GradientAveraging


def build():
    torch.manual_seed(0)
    model = torch.nn.Linear(4096, 2)
    return model, torch.optim.SGD(model.parameters(), 1e-4)


def train_one_step(model, optimizer, step):
    """All peers draw the same batch, so the run must follow plain training whoever is in it."""
    batch = torch.randn(4, 4098, generator=torch.Generator().manual_seed(step))
    optimizer.zero_grad()
    (model(batch[:, 2:]) - batch[:, :2]).square().mean().backward()
    optimizer.step()


def train(folder, name, min_peers):
    """Until 20 steps after a lost peer has been replaced."""
    model, inner = build()
    last, has_lost_one, draft = math.inf, min_peers == 1, folder / f"{name}.new"
    with GradientAveraging(model, inner, min_peers=min_peers) as optimizer:
        while optimizer.steps < last:
            train_one_step(model, optimizer, optimizer.steps)
            if len(optimizer.contributors) < 3:
                has_lost_one = True
            elif has_lost_one:
                last = min(last, optimizer.steps + 20)
            draft.write_text(json.dumps([optimizer.steps, len(optimizer.contributors)]))
            draft.replace(folder / name)
    print(json.dumps([last, model.weight.tolist()]))


@pytest.mark.parametrize("closed", ["bc", "abc"])
def test_training_goes_on_through_a_death_and_a_join(can_make_a_lab, tmp_path, closed):
    flags = ["--relay"] if closed == "abc" else []
    environment = {
        "PATH": os.environ["PATH"],
        "FERRULE_SECRET": "the secret of a test's run",
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
    }
    with Lab([*"abc", "master"], PROGRAMS, homes={f"home-{h}": [h] for h in closed}) as lab:
        environment["FERRULE_MASTER"] = lab.start_master("master", *flags, env=environment)

        def start(host, min_peers):
            command = [sys.executable, __file__, tmp_path, host, min_peers]
            return lab.start(host, command, env=environment, stdout=subprocess.PIPE)

        def progress():
            path = tmp_path / "a"
            return json.loads(path.read_text()) if path.exists() else (0, 0)

        def await_steps_among(peers):
            goal = progress()[0] + 20
            wait_until(lambda: progress()[0] > goal and progress()[1] == peers, f"{peers}", 120)

        trainers = [start(host, 3) for host in "abc"]
        await_steps_among(3)
        trainers.pop().kill()
        await_steps_among(2)
        if flags:
            lab.masters["master"].kill()
            wait_until(lambda: not lab.run("master", ["ss", "-Hltn"]), "the master to end")
            lab.start_master("master", *flags, env=environment)
            await_steps_among(2)
        trainers.append(start("c", 1))
        results = [json.loads(each.communicate(timeout=120)[0]) for each in trainers]

    assert results[0] == results[1] == results[2]
    steps, weights = results[0]
    model, optimizer = build()
    for step in range(steps):
        train_one_step(model, optimizer, step)
    torch.testing.assert_close(torch.tensor(weights), model.weight, rtol=0, atol=1e-6)


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
