"""The threads that wait for calls, and then run the callbacks of their futures."""

import queue
import threading
import weakref
from collections.abc import Callable

Task = Callable[[], None]


class _ThreadState(threading.local):
    runs_callbacks = False


# One for all groups, since a callback of one can wait for a future of another.
_thread = _ThreadState()


class Callbacks:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._queue: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._has_runner = self._is_closed = False

    def run(self, task: Task, in_turn: bool) -> None:
        """Never waits. A task that is not in turn gets a thread to itself."""
        with self._lock:
            # A callback may wait for a future that it takes, as PowerSGD's does.
            if not in_turn or _thread.runs_callbacks or self._is_closed:
                self._start(task)
                return
            self._queue.put(task)
            if not self._has_runner:
                self._has_runner = True
                self._start(self._run_queue)

    def close(self) -> None:
        """Waits for all tasks, since one that is inside PyTorch aborts the interpreter's exit."""
        with self._lock:
            self._is_closed = True
            self._queue.put(None)
        while not _thread.runs_callbacks and (threads := self._alive()):
            for thread in threads:
                thread.join()

    def _alive(self) -> list[threading.Thread]:
        with self._lock:
            return [thread for thread in self._threads if thread.is_alive()]

    def _start(self, task: Task) -> None:
        def run() -> None:
            _thread.runs_callbacks = True
            task()

        thread = threading.Thread(target=run, name="ferrule-futures", daemon=True)
        thread.start()
        self._threads.add(thread)

    def _run_queue(self) -> None:
        while (task := self._queue.get()) is not None:
            task()
            del task  # It holds tensors.
