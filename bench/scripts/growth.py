#!/usr/bin/env python3
"""Shows how time and memory grow with ten times the size, the tensors and the calls in flight."""

import functools
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable

import numpy as np

import ferrule

Job = Callable[[ferrule.Communicator, int], Callable[[], object]]


def size(comm: ferrule.Communicator, count: int) -> Callable[[], object]:
    return functools.partial(comm.all_reduce, np.ones(count, np.uint8), "max")


def tensors(comm: ferrule.Communicator, count: int) -> Callable[[], object]:
    arrays = {str(index): np.ones(64) for index in range(count)}
    state = ferrule.SharedState(arrays)

    def repair_all() -> None:
        for array in arrays.values():
            array[0] = comm.rank
        comm.sync(state)

    return repair_all


def calls(comm: ferrule.Communicator, count: int) -> Callable[[], object]:
    arrays = [np.ones(64) for _ in range(count)]
    return lambda: [each.wait() for each in [comm.start.all_reduce(one, "max") for one in arrays]]


def measure(master: str, job: Job, count: int) -> tuple[float, float]:
    """Seconds, and the MiB by which the peak of memory rose."""
    with ferrule.Communicator.join(master, min_peers=2, port=0, transport="tcp") as comm:
        run = job(comm, count)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        times = []
        for _ in range(6):
            comm.barrier()
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return statistics.median(times[1:]), (peak - before) / 1024


def main() -> None:
    jobs: dict[Job, int] = {size: 50 << 20, tensors: 5000, calls: 5000}
    with ferrule.Master("127.0.0.1:0") as master:
        for job, small in jobs.items():
            for count in (small, 10 * small):
                with multiprocessing.get_context("spawn").Pool(2) as pool:
                    seconds, mib = max(pool.starmap(measure, [(master.address, job, count)] * 2))
                print(f"{job.__name__:8} {count:10} {seconds * 1e3:9.1f} ms {mib:7.1f} MiB")


if __name__ == "__main__":
    main()
