"""The manual's programs for the Hugging Face Trainer and Accelerate train on the backend."""

import importlib.util
import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
from user_programs import blocks

PROGRAMS = [code for name, code in blocks("py").items() if name.startswith("pytorch_")]


def as_rank(code, rank, port):
    os.environ |= {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": "2",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    torch.manual_seed(rank)
    exec(code, names := {})
    # The ranks began with different weights and data, and every step took a collective.
    assert dist.get_backend() == "ferrule"
    assert dist.group.WORLD._get_backend(torch.device("cpu"))._get_sequence_number_for_group() > 9
    own = torch.nn.utils.parameters_to_vector(names["model"].parameters()).detach()
    dist.all_gather(weights := [torch.empty_like(own) for _ in range(2)], own)
    assert torch.equal(*weights)
    dist.destroy_process_group()


def run_programs(ports, folder):
    """The imports take most of the time, so the ranks are forked after them."""
    os.chdir(folder)
    from transformers import GPT2LMHeadModel, Trainer  # noqa: F401

    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=as_rank, args=(code, rank, port), daemon=True)
        for code, port in zip(PROGRAMS, ports, strict=True)
        for rank in range(2)
    ]
    [rank.start() for rank in ranks]
    [rank.join(60) for rank in ranks]
    return [rank.exitcode for rank in ranks]


def test_one_line_puts_trainer_and_accelerate_on_the_backend(cluster, tmp_path):
    if not all(map(importlib.util.find_spec, ["transformers", "accelerate"])):
        pytest.skip("needs transformers and accelerate")
    stores = [dist.TCPStore("127.0.0.1", 0, is_master=True) for _ in PROGRAMS]
    child = cluster.spawn(run_programs, [store.port for store in stores], tmp_path)
    assert child.result() == [0] * 4
