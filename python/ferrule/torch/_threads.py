"""The threads of a group, which wait for its calls and run the callbacks of their futures."""

import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable

Task = Callable[[], None]

_MOST_IDLE = 4


class _ThreadState(threading.local):
    is_ours = False
    has_device = False


# One for all groups, since a callback of one can close another.
_thread = _ThreadState()


def lacks_device() -> bool:
    """True once on each of these threads, and never on one of the program's."""
    lacks, _thread.has_device = _thread.is_ours and not _thread.has_device, True
    return lacks


class Threads:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._idle: list[queue.SimpleQueue[Task | None]] = []
        self._serial_tasks: deque[Task] = deque()
        self._is_closed = False

    def run(self, task: Task) -> None:
        """Never waits. The task has a thread to itself."""
        with self._lock:
            if self._idle:
                return self._idle.pop().put(task)
            inbox: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
            inbox.put(task)
            thread = threading.Thread(
                target=self._serve, args=(inbox,), name="ferrule-futures", daemon=True
            )
            thread.start()
            self._threads.add(thread)

    def run_serially(self, task: Task) -> None:
        """Never waits. The tasks that are given here share a thread, and run in order."""
        with self._lock:
            self._serial_tasks.append(task)
            if len(self._serial_tasks) == 1:
                self.run(self._run_serial_tasks)

    def close(self, joins: bool) -> None:
        """`joins` waits for all tasks, since one inside PyTorch aborts the interpreter's exit."""
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().put(None)
        while joins and not _thread.is_ours and (threads := self._alive()):
            for thread in threads:
                thread.join()

    def _alive(self) -> list[threading.Thread]:
        with self._lock:
            return [thread for thread in self._threads if thread.is_alive()]

    def _serve(self, inbox: "queue.SimpleQueue[Task | None]") -> None:
        _thread.is_ours = True
        while (task := inbox.get()) is not None:
            task()
            del task  # It holds tensors.
            with self._lock:
                if self._is_closed or len(self._idle) == _MOST_IDLE:
                    return
                self._idle.append(inbox)

    def _run_serial_tasks(self) -> None:
        while True:
            self._serial_tasks[0]()
            with self._lock:
                self._serial_tasks.popleft()
                if not self._serial_tasks:
                    return
