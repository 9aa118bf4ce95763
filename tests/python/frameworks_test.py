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

from ferrule.torch import DiLoCo, GradientAveraging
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


def keep_the_best_model(folder):
    from transformers import Trainer, TrainingArguments

    from ferrule.torch.huggingface import ElasticCallback

    class Drifting(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": self.weight.sum() * (1 if self.training else -1)}

    model, data = Drifting(1, 1), [{"x": 0, "labels": 0}]
    start = model.weight.item()
    optimizer = DiLoCo(model, torch.optim.SGD(model.parameters(), 1), inner_steps=2, group="best")
    every = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_grad_norm": 0}
    arguments = TrainingArguments(folder, max_steps=4, load_best_model_at_end=True, **every)
    parts = {"optimizers": (optimizer, None), "callbacks": [ElasticCallback(optimizer)]}
    Trainer(model, arguments, train_dataset=data, eval_dataset=data, **parts).train()
    assert model.weight.item() == pytest.approx(start - 1)


def clip_and_overflow(folder):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    from ferrule.torch.lightning import ElasticCallback

    class Overflowing(lightning.LightningModule):
        def training_step(self, batch):
            return self.weight * batch.sum()

        def configure_optimizers(self):
            return GradientAveraging(self, torch.optim.SGD(self.parameters(), 1), group="clip")

    model = Overflowing()
    model.weight = torch.nn.Parameter(torch.zeros(()))
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    options = {"max_steps": 3, "gradient_clip_val": 2, "default_root_dir": folder}
    trainer = lightning.Trainer(plugins=precision, callbacks=ElasticCallback(), **options)
    trainer.fit(model, torch.utils.data.DataLoader(torch.tensor([1, torch.inf, 5, 1])))
    assert model.weight.item() == pytest.approx(-3)


def run_both(name, master, folder):
    os.environ |= {"FERRULE_MASTER": master, "CUDA_VISIBLE_DEVICES": ""}
    importlib.import_module(MODULES[name])  # This is slow, so the peers are forked after it.
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        results = list(pool.map(run_example, [name] * 2, [folder] * 2, [False, True]))
    # These are here to share the import.
    if check := {"trainer": keep_the_best_model, "lightning": clip_and_overflow}.get(name):
        check(folder)
    return results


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
