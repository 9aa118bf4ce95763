"""A follower's copy of DiLoCo's outer state, which it moves by the means in its sponsor's log."""

import time

from ferrule.torch._feeds import Subscription, View
from ferrule.torch._offer import decode, name_of_mean
from ferrule.torch._outer import Outer
from ferrule.torch._roles import Mark


class Replay:
    """The peer's own outer state stays as it is, since the run may yet have to go on from that."""

    def __init__(self, own: Outer, patience_s: float) -> None:
        self.outer, self._patience_s = own.twin(), patience_s
        self.has_base = False  # The twin holds a state that the run has had.
        self._source: tuple[int, Subscription] | None = None  # The log's key, and its feed.
        self._count = 0  # Of the means in that log that have been applied.
        self._progress: tuple[int, float] | None = None  # A count that grows, and since when.

    def advance(self, key: int, log: Subscription, view: View) -> bool:
        """Returns whether it is level. After a long replay, `view` is too old to tell."""
        is_short = view.revision - 1 - self._count <= len(self.outer.fragments)
        is_level = view.is_level and view.has_publisher and is_short
        if self._source is None:
            is_level = False
            log.read(self.outer.shared())
            self._count, self._progress = 0, None
            self._source, self.has_base = (key, log), True
        while (name := name_of_mean(self._count + 1)) in view.sizes:
            self.outer.step(decode(log.read_bytes(view, name), self.outer.change.dtype))
            self._count += 1
        return is_level

    def leave_log(self) -> None:
        self._source = None

    def mark(self) -> Mark:
        """Members wait for a peer whose mark is behind, so it has none once its download stalls."""
        if (source := self._source) is None:
            return Mark()
        key, log = source
        now, done = time.monotonic(), log.bytes_received + self._count
        if self._progress is None or self._progress[0] != done:
            self._progress = done, now
        if now - self._progress[1] > self._patience_s:
            return Mark()
        return Mark(key, self._count)
