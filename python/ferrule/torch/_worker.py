"""A thread that works beside the training loop until it is told to stop."""

import atexit
import os
import threading
from collections.abc import Callable

import torch

from ferrule.torch._cuda import on_device

# A worker notices within a beat, unless it is copying tensors or dialling the master.
_STOPS_WITHIN_S = 1
_ENDS_WITHIN_S = 30

_running: set["Worker"] = set()
os.register_at_fork(after_in_child=_running.clear)


class Stopped(Exception):
    """It unwinds the work of a worker that has been told to stop."""


class Worker:
    def __init__(self, name: str, work: Callable[[], None], device: torch.device) -> None:
        """`device` is that of the tensors that the work uses."""
        self._device = device
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(work,), name=name, daemon=True)

    def start(self) -> None:
        _running.add(self)
        self._thread.start()

    def _run(self, work: Callable[[], None]) -> None:
        try:
            with on_device(self._device):
                work()
        except Stopped:
            pass
        finally:
            _running.discard(self)

    def pause(self, seconds: float = 0) -> None:
        """For the work to call. It raises `Stopped` once the worker has been told to stop."""
        if self._stop.wait(seconds):
            raise Stopped

    def stop(self, timeout_s: float = _STOPS_WITHIN_S) -> None:
        self._stop.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout_s)


@atexit.register
def _stop_all() -> None:
    """An interpreter that shuts down aborts if it finds a daemon thread inside native code."""
    for worker in list(_running):
        worker.stop(_ENDS_WITHIN_S)
