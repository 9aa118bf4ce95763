"""The CPUs on which Ferrule's threads may run."""

import ctypes.util
import os
from pathlib import Path

from host import MASTER, HostTest, main
from lab import wait_until


def reactor_cpus(process: int) -> list[set[int]]:
    """Reactors are the threads with that name."""
    threads = Path(f"/proc/{process}/task").iterdir()
    reactors = (thread for thread in threads if (thread / "comm").read_text() == "ferrule\n")
    return [os.sched_getaffinity(int(thread.name)) for thread in reactors]


class Threads(HostTest):
    def setUp(self) -> None:
        super().setUp()
        # This leaves us all that the cpuset allows.
        os.sched_setaffinity(0, range(1024))
        self.cpus = sorted(os.sched_getaffinity(0))
        if len(self.cpus) < 2:
            self.skipTest("there is only one CPU")

    def expect(self, launcher: str, caller: list[int], reactor: list[int]) -> None:
        self.new_host()
        self.start_master(*MASTER)
        peer = self.start(*launcher.split(), "ferrule-lab-peer", "--master", "127.0.0.1")
        self.assertIn("rank", peer.stdout.readline())
        self.assertEqual(os.sched_getaffinity(peer.pid), set(caller))
        self.assertEqual(reactor_cpus(peer.pid), [set(reactor)])

    def openmp(self, places: str) -> str:
        library = ctypes.util.find_library("gomp") or self.skipTest("there is no libgomp")
        return f"env LD_PRELOAD={library} OMP_PROC_BIND=true OMP_PLACES={places}"

    def test_one_cpu(self) -> None:
        self.expect(f"taskset -c {self.cpus[0]}", self.cpus[:1], self.cpus)

    def test_openmp(self) -> None:
        self.expect(self.openmp("threads"), self.cpus[:1], self.cpus)

    def test_wider_choices(self) -> None:
        if len(self.cpus) < 4:
            self.skipTest("it takes four CPUs to tell these apart")
        a, b, c = self.cpus[:3]
        self.expect(f"taskset -c {a},{b}", [a, b], [a, b])
        self.expect(f"taskset -c {a},{b} {self.openmp('threads')}", [a], [a, b])
        self.expect(self.openmp(f"{{{a},{b}}},{{{c}}}"), [a, b], [a, b, c])

    def test_pinned_benchmark(self) -> None:
        bench = self.start("ferrule-bench", *"barrier --peers 2 --pin -n 1000000".split())
        wait_until(lambda: len(self.pinned_reactors(bench.pid)) == 2, "two pinned reactors", 10)

    def pinned_reactors(self, parent: int) -> set[int]:
        """The CPUs of the reactors that share one CPU with the rest of their process."""
        found = set()
        for child in Path("/proc").glob("[0-9]*"):
            if f"PPid:\t{parent}\n" in (child / "status").read_text():
                own = os.sched_getaffinity(int(child.name))
                if len(own) == 1 and reactor_cpus(int(child.name)) == [own]:
                    found |= own
        return found


if __name__ == "__main__":
    main()
