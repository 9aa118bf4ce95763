"""Runs each Python program of the manual as two peers."""

import os
import runpy

import pytest
from support import HAS_TORCH

pages = runpy.run_path(os.path.join(os.path.dirname(__file__), "../docs/pages.py"))
PROGRAMS = pages["blocks"]("python")


def execute(code, environment):
    os.environ |= environment
    exec(code, {})
    return True


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs(cluster, name):
    code, environment = PROGRAMS[name], {"FERRULE_MASTER": cluster.address}
    if "torch" in code and not HAS_TORCH:
        pytest.skip("needs PyTorch")
    if "init_process_group" in code:
        import torch.distributed as dist

        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        environment = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(store.port),
            "WORLD_SIZE": "2",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
        }
    peers = [cluster.spawn(execute, code, environment | {"RANK": rank}) for rank in "01"]
    assert all(peer.result() for peer in peers)
