"""Tells whether a callback waits for something that its own turn holds up.

A wait for a future is inside PyTorch and cannot be intercepted, so the thread is watched from
outside. Polls are counted in place of time, which also passes while a process is stopped.
"""

import dis
import sys
import threading
import time
from pathlib import Path

POLL_S = 0.01
_POLLS_IN_A_WAIT = 3
_POLLS_ASLEEP = 300
_POLLS_ANYWHERE = 6000


class StallWatch:
    """Made by the thread to watch, and polled by another."""

    def __init__(self) -> None:
        self._ident, self._native_id = threading.get_ident(), threading.get_native_id()
        self._clock = time.pthread_getcpuclockid(self._ident)
        self._used_ns = 0
        self.reset()

    def reset(self) -> None:
        self._polls = self._polls_asleep = self._polls_in_a_wait = 0

    def is_stalled(self) -> bool:
        self._polls += 1
        used_ns, self._used_ns = self._used_ns, time.clock_gettime_ns(self._clock)
        is_asleep = used_ns == self._used_ns and not self._lacks_a_core()
        self._polls_asleep = self._polls_asleep + 1 if is_asleep else 0
        self._polls_in_a_wait = (
            self._polls_in_a_wait + 1 if is_asleep and self._is_in_a_wait() else 0
        )
        return (
            self.is_waiting()
            or self._polls_asleep >= _POLLS_ASLEEP
            or self._polls >= _POLLS_ANYWHERE
        )

    def is_waiting(self) -> bool:
        """Otherwise a thread that counts as stalled may only be slow."""
        return self._polls_in_a_wait >= _POLLS_IN_A_WAIT

    def _is_in_a_wait(self) -> bool:
        """Whether its innermost Python frame is calling a method named `wait`."""
        frame = sys._current_frames()[self._ident]
        names = [
            instruction.argval
            for instruction in dis.get_instructions(frame.f_code)
            if instruction.offset <= frame.f_lasti and instruction.opcode in dis.hasname
        ]
        return names[-1:] == ["wait"]

    def _lacks_a_core(self) -> bool:
        try:
            status = Path(f"/proc/self/task/{self._native_id}/stat").read_bytes()
        except OSError:
            return False
        return status.rpartition(b")")[2].split()[0] != b"S"
