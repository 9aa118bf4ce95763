"""All-reduce through Python, for compare.py: `torch.distributed` on a backend, or PCCL.

It times as ferrule-bench does, and writes the same JSON. `ddp` times a step of DDP with that many
bytes of gradients and little to compute.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

PCCL_MASTER = "127.0.0.1:48148"  # In the network namespace of one launch.
LAYERS = 8


@dataclass
class Subject:
    values: Any  # The result, as a NumPy array.
    fill: Callable[[], object]
    run: Callable[[], object]
    expected: float


def on_torch(rank: int, flags: argparse.Namespace, folder: str) -> Subject:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    ours: dict[str, object] = {"restore": True} if flags.restore else {}
    if flags.pin and flags.library == "ferrule":
        # A reactor does not inherit a binding to one core, as the other libraries' threads do.
        ours["cores"] = list(os.sched_getaffinity(0))
    options = {"pg_options": ours} if ours else {}
    dist.init_process_group(
        flags.library,
        f"file://{folder}/store",
        rank=rank,
        world_size=flags.peers,
        **options,  # type: ignore[arg-type]
    )
    count, total = flags.b // 4, flags.peers * (flags.peers + 1) / 2
    if flags.collective == "all_reduce":
        values = torch.empty(count)
        return Subject(
            values.numpy(), lambda: values.fill_(rank + 1), lambda: dist.all_reduce(values), total
        )

    width = int((count / LAYERS) ** 0.5)
    layers = [torch.nn.Linear(width, width, bias=False) for _ in range(LAYERS)]
    for layer in layers:
        torch.nn.init.eye_(layer.weight)
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*layers), gradient_as_bucket_view=True
    )
    gradient = np.empty(width, np.float32)

    def step() -> None:
        model.zero_grad(set_to_none=False)
        model(torch.full((1, width), rank + 1.0)).sum().backward()
        gradient[:] = torch.as_tensor(layers[0].weight.grad)[0].numpy()

    step()  # DDP lays out its buckets after the first.
    return Subject(gradient, lambda: None, step, total / flags.peers)


def on_pccl(rank: int, flags: argparse.Namespace, folder: str) -> Subject:
    import pccl

    comm = pccl.Communicator(PCCL_MASTER, p2p_connection_pool_size=flags.parts)
    comm.connect()
    while comm.get_attribute(pccl.Attribute.GLOBAL_WORLD_SIZE) < flags.peers:
        comm.update_topology()
    values = np.empty(flags.b // 4, np.float32)
    parts = [part for part in np.array_split(values, flags.parts) if part.size]

    def run() -> None:
        calls = [
            comm.all_reduce_async(part, part, op=pccl.ReduceOp.SUM, tag=tag)
            for tag, part in enumerate(parts)
        ]
        for call in calls:
            call.wait()

    return Subject(values, lambda: values.fill(rank + 1), run, flags.peers * (flags.peers + 1) / 2)


def measure(rank: int, flags: argparse.Namespace, folder: str, gate: Any, results: Any) -> None:
    if flags.pin:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[rank % len(cores)]])
    subject = (on_pccl if flags.library == "pccl" else on_torch)(rank, flags, folder)

    def meet() -> None:
        """It spins, since a sleeper would wake later than a small operation takes."""
        gate[rank] += 1
        while min(gate[:]) < gate[rank]:
            os.sched_yield()

    times = []
    for _ in range(flags.w + flags.n):
        subject.fill()
        meet()
        start, cpu_start = time.perf_counter(), time.process_time()
        subject.run()
        times.append((time.perf_counter() - start, time.process_time() - cpu_start))
        meet()
    results.put((times[flags.w :], int((~np.isclose(subject.values, subject.expected)).sum())))
    meet()
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["ferrule", "gloo", "pccl"])
    parser.add_argument("collective", choices=["all_reduce", "ddp"])
    for flag, default in {"--peers": 2, "--parts": 1, "-b": 4, "-e": 4, "-n": 20, "-w": 5}.items():
        parser.add_argument(flag, type=int, default=default)
    for flag in ("--restore", "--in-place", "--pin"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("-J", type=Path, default="/dev/stdout")
    flags = parser.parse_args()
    if flags.collective == "ddp" and flags.b < 4 * LAYERS:
        sys.exit(f"ddp needs a size of at least {4 * LAYERS} bytes, for its {LAYERS} layers")

    # PCCL's master has threads, so its peers cannot be forked.
    context: Any = multiprocessing.get_context("spawn" if flags.library == "pccl" else "fork")
    if flags.library == "pccl":
        import pccl

        master = pccl.MasterNode(PCCL_MASTER)
        master.run()
    else:
        import torch  # noqa: F401
    gate, results = context.RawArray("q", flags.peers), context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        peers = [
            context.Process(target=measure, args=(rank, flags, folder, gate, results), daemon=True)
            for rank in range(flags.peers)
        ]
        for peer in peers:
            peer.start()
        while results.empty():
            if any(peer.exitcode for peer in peers):
                sys.exit("a peer failed")
            time.sleep(0.05)
        times, wrong = zip(*(results.get() for _ in peers), strict=True)
    if any(wrong):
        sys.exit(f"{sum(wrong)} elements were wrong")
    wall, cpu = np.array(times).T
    result = {
        "time_us": statistics.median(wall.max(axis=1)) * 1e6,
        "cpu_s_per_gb": cpu.mean(axis=0).max() / flags.b * 1e9,
    }
    flags.J.write_text(json.dumps({"results": [{"bytes": flags.b, "in_place": result}]}))
    for peer in peers:
        peer.join()
    os._exit(0)  # PCCL's master would wait for ever.


if __name__ == "__main__":
    main()
