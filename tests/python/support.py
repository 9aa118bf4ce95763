"""Peers as processes. They are forked from a server that has done the slow imports once."""

import importlib.util
import multiprocessing
import os
import signal
import time
import traceback

import ferrule

HAS_TORCH = importlib.util.find_spec("torch") is not None
PATIENCE_S = 120

os.environ |= {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "FERRULE_SOCKET_IFNAME": "lo",
    "PYTHONPATH": os.path.dirname(__file__),
}
context = multiprocessing.get_context("forkserver")
# PyTorch's own tests start the CUDA driver when they are imported, and no fork can use it then.
upstream = [] if os.path.exists("/dev/nvidiactl") else ["torch_upstream_test"]
context.set_forkserver_preload(
    ["pytest", "ferrule.torch", "torch.distributed.fsdp", "torch_scenarios", *upstream]
)


def start_afresh(monkeypatch, **environment):
    """The test's children are then new programs, for variables that only the loader reads."""
    monkeypatch.setitem(globals(), "context", multiprocessing.get_context("spawn"))
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "a condition did not come true"
        time.sleep(0.005)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def _run(outcome, body, arguments):
    try:
        outcome.send((True, body(*arguments)))
    except BaseException:
        outcome.send((False, traceback.format_exc()))


class Child:
    def __init__(self, body, *arguments):
        self._outcome, writer = context.Pipe(duplex=False)
        self.process = context.Process(target=_run, args=(writer, body, arguments))
        self.process.start()
        writer.close()

    def result(self):
        """What the body returned, or None if the child was killed."""
        assert self._outcome.poll(PATIENCE_S), "a child hangs"
        try:
            succeeded, value = self._outcome.recv()
        except EOFError:
            self.process.join()
            assert self.process.exitcode == -signal.SIGKILL
            return None
        assert succeeded, value
        self.process.join(PATIENCE_S)
        assert self.process.exitcode == 0
        return value


def _as_member(body, master, size, rank, options):
    with ferrule.Communicator.join(
        master, min_peers=size, rank_key=rank, name=f"peer-{rank}", port=0, **options
    ) as comm:
        return body(comm)


class Cluster:
    def __init__(self, folder):
        self.master = ferrule.Master("127.0.0.1:0")
        self.address = self.master.address
        self.folder = folder
        self._children = []

    def spawn(self, body, *arguments):
        self._children.append(Child(body, *arguments))
        return self._children[-1]

    def run(self, size, body, **options):
        """Gives `body` a communicator on each rank, and returns the results."""
        group = [
            self.spawn(_as_member, body, self.address, size, rank, options) for rank in range(size)
        ]
        return [child.result() for child in group]

    def spawn_torch(self, size, body, *arguments, backend="ferrule", **options):
        """Runs `body(rank, *arguments)` inside a default process group."""
        store = f"file://{self.folder}/store-{len(self._children)}"
        options |= {"backend": backend, "init_method": store, "world_size": size}
        return [
            self.spawn(_in_process_group, body, rank, arguments, options) for rank in range(size)
        ]

    def run_torch(self, *arguments, **options):
        return [child.result() for child in self.spawn_torch(*arguments, **options)]

    def close(self):
        for child in self._children:
            child.process.kill()
            child.process.join()
        self.master.close()


def _in_process_group(body, rank, arguments, options):
    import torch.distributed as dist

    dist.init_process_group(rank=rank, **options)
    result = body(rank, *arguments)
    dist.destroy_process_group()
    return result
