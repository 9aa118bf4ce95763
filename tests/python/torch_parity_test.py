"""The same scenarios on Gloo and on Ferrule, over shared memory and over TCP, give the same."""

import os
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import eventually
from torch_scenarios import CALLS, RANKS, TRAINING

VARIANTS = [("gloo", ""), ("ferrule", "auto"), ("ferrule", "tcp")]


def as_plain_data(seen):
    """A tensor would travel to the test in shared memory, which ends with its process."""
    if isinstance(seen, torch.Tensor):
        values = torch.view_as_real(seen) if seen.is_complex() else seen
        return {"type": str(seen.dtype), "values": values.detach().double().numpy()}
    if isinstance(seen, dict):
        return {key: as_plain_data(value) for key, value in seen.items()}
    return list(map(as_plain_data, seen)) if isinstance(seen, list | tuple) else seen


def differences(ours, gloo, tolerance, path):
    if type(ours) is not type(gloo):
        yield f"{path}: {ours}, on Gloo {gloo}"
    elif isinstance(gloo, dict) and ours.keys() == gloo.keys():
        for key in gloo:
            yield from differences(ours[key], gloo[key], tolerance, f"{path}/{key}")
    elif isinstance(gloo, list) and len(ours) == len(gloo):
        for index, pair in enumerate(zip(ours, gloo, strict=True)):
            yield from differences(*pair, tolerance, f"{path}/{index}")
    elif hasattr(gloo, "shape"):
        if ours.shape != gloo.shape or not np.allclose(ours, gloo, tolerance, tolerance / 10):
            yield f"{path}: {ours}, on Gloo {gloo}"
    elif ours != gloo:
        yield f"{path}: {ours}, on Gloo {gloo}"


def shut_down(rank, folder):
    """With a receive that nobody will match, and a collective that nobody waits for."""
    unmatched = dist.irecv(torch.empty(1), (rank + 1) % RANKS)
    dist.all_reduce(total := torch.ones(1), async_op=True)
    dist.barrier()
    began = time.monotonic()
    dist.destroy_process_group()
    seconds = time.monotonic() - began
    (folder / f"left-{rank}").touch()
    eventually(lambda: len(list(folder.glob("left-?"))) == RANKS)
    del unmatched
    return total, seconds < 10


def run_variants(rank, scenarios, folder):
    seen = []
    for backend, transport in VARIANTS:
        os.environ["FERRULE_TRANSPORT"] = transport
        (own := folder / f"{backend}-{transport}").mkdir(exist_ok=True)
        dist.init_process_group(backend, f"file://{own}/store", rank=rank, world_size=RANKS)
        results = {each.__name__: as_plain_data(each(rank, own)) for each in scenarios}
        if backend == "ferrule":
            communicator = dist.group.WORLD._get_backend(torch.device("cpu"))._group.communicator
            assert (communicator.statistics().shared_memory_bytes == 0) == (transport == "tcp")
        seen.append(results | {"shut_down": as_plain_data(shut_down(rank, own))})
    return seen


@pytest.mark.parametrize(
    ("scenarios", "tolerance"), [(CALLS, 0), (TRAINING, 1e-4)], ids=["calls", "training"]
)
def test_ferrule_does_what_gloo_does(cluster, tmp_path, scenarios, tolerance):
    ranks = [cluster.spawn(run_variants, rank, scenarios, tmp_path) for rank in range(RANKS)]
    found = []
    for rank, child in enumerate(ranks):
        gloo, *others = child.result()
        for (_, transport), ours in zip(VARIANTS[1:], others, strict=True):
            found += differences(ours, gloo, tolerance, f"rank {rank} by {transport}")
    assert not found, "\n".join(found)
