"""The examples for Trainer, Accelerate and Lightning, with a peer that joins in the middle."""

import importlib
import importlib.util
import multiprocessing
import os
import runpy
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from elastic_support import bits_of, draw, record_warnings, wait_for_newcomer
from support import eventually
from user_programs import ROOT

from ferrule.torch._elastic import Elastic

JOINS_AT, STEPS = 15, 60
MODULES = {"trainer": "transformers.trainer", "accelerate": "accelerate", "lightning": "lightning"}


def run_example(name, folder, is_late):
    rates, step, warnings = {}, Elastic.step, record_warnings()

    def watched(self, closure=None):
        if self.steps == JOINS_AT - 1:
            wait_for_newcomer(self, folder / "invited")
        loss = step(self, closure)
        rates[self.steps] = self.param_groups[0]["lr"]
        return loss

    Elastic.step = watched
    if is_late:
        eventually((folder / "invited").exists)
    torch.manual_seed(is_late)
    example = runpy.run_path(ROOT / f"examples/elastic_{name}.py")
    if name == "trainer":
        log = example["trainer"].state.log_history
        losses = {each["step"]: each["loss"] for each in log if "loss" in each}
        assert min(losses) == 10 + 10 * is_late and losses[STEPS] < 3.6  # It starts at ln 256.
    else:
        points, layers = draw(1, 1000, 8), getattr(example["model"], "layers", example["model"])
        error = layers(points) - points.sum(1, keepdim=True).tanh()
        assert error.square().mean() < 0.25  # It starts at 0.75.
    assert len(warnings()) == (not is_late), warnings()  # The founder's says that it has founded.
    return rates, bits_of(example["model"].cpu())


def run_both(name, master, folder):
    os.environ |= {"FERRULE_MASTER": master, "CUDA_VISIBLE_DEVICES": ""}
    importlib.import_module(MODULES[name])  # This is slow, so the peers are forked after it.
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(run_example, [name] * 2, [folder] * 2, [False, True]))


@pytest.mark.parametrize("name", MODULES)
def test_a_joiner_takes_over_the_step_and_the_schedule(cluster, tmp_path, name):
    if importlib.util.find_spec(MODULES[name].partition(".")[0]) is None:
        pytest.skip(f"needs {MODULES[name]}")
    founder, joiner = cluster.spawn(run_both, name, cluster.address, tmp_path).result()
    assert list(founder[0]) == list(range(1, STEPS + 1))
    assert len(set(founder[0].values())) > STEPS / 2
    assert joiner == (
        {step: founder[0][step] for step in range(JOINS_AT + 1, STEPS + 1)},
        founder[1],
    )
