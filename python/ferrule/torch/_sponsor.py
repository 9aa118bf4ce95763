"""A member's side of a join in the background: it serves its state to those that follow it.

A thread does all of that, so a follower gets level whether or not the member steps. The loop only
hands it each mean, and keeps out of the way while the thread copies what a step would change. Any
other write, such as a load, may spoil what a follower gets. The sync that admits it repairs that.
"""

import collections
import contextlib
import logging
import secrets
import threading
from collections.abc import Iterator

import torch

from ferrule import _native
from ferrule.torch import _cuda
from ferrule.torch._feeds import BEAT_S, Feed, Feeds
from ferrule.torch._offer import TEXT, Offer, encode, fingerprint, name_of_mean
from ferrule.torch._outer import Arrival, Outer
from ferrule.torch._parcel import Packed, to_bytes
from ferrule.torch._roles import Mark
from ferrule.torch._tensors import Transit, local
from ferrule.torch._training_state import TrainingState
from ferrule.torch._worker import Stopped, Worker

_log = logging.getLogger("ferrule")

# A log holds the means of this many rounds, and more while they are below both other bounds.
_LOG_ROUNDS = 16
_LOG_BYTES = 1 << 30
_LOG_MEANS = 1024


class _MeanLog:
    """The loop's thread records means, and the sponsor's appends them to the feed."""

    def __init__(self, feed: Feed, key: int, outer: Outer) -> None:
        self.feed, self._key, self._outer = feed, key, outer
        self._waiting: collections.deque[Arrival] = collections.deque()
        self._count = self._appended_bytes = 0
        self.is_full = False

    def mark(self) -> Mark:
        return Mark() if self.is_full or not self.feed.revision else Mark(self._key, self._count)

    def record(self, arrival: Arrival) -> None:
        if self.is_full or not self.feed.revision:
            return
        held_bytes = self._appended_bytes + (len(self._waiting) + 1) * arrival.values.nbytes
        is_long = self._count >= _LOG_ROUNDS * len(self._outer.fragments)
        self.is_full = is_long and (held_bytes > _LOG_BYTES or self._count >= _LOG_MEANS)
        if not self.is_full:
            # The buffer is about to take the next change.
            values = arrival.values.to(self._outer.change.dtype, copy=True)
            self._waiting.append(arrival._replace(values=values))
            self._count += 1

    def flush(self) -> None:
        for _ in range(len(self._waiting)):
            encoded = encode(self._waiting.popleft())
            self.feed.append({name_of_mean(self.feed.revision): encoded})
            self._appended_bytes += encoded.nbytes


class Sponsor:
    """It serves nobody until `start`, and for one membership only."""

    def __init__(self, training: TrainingState, feeds: Feeds) -> None:
        self._training, self._feeds = training, feeds
        self._worker = Worker("ferrule-sponsor", self._watch, training.device)
        self._inner_lock = threading.Lock()
        self._stepped: _cuda.Event | None = None  # Behind the last inner step, on its stream.
        self._outer_lock = threading.Lock()
        self._means: _MeanLog | None = None
        self._frozen: dict[str, torch.Tensor] = {}

    def start(self, member: _native.Member) -> None:
        self._member, self._outline = member, self._training.outline()
        self._worker.start()

    def stop(self) -> None:
        self._worker.stop()

    def find_frozen(self) -> None:
        """Only the loop's thread may look, since FSDP swaps a parameter's memory during a pass."""
        self._frozen = {name: local(each) for name, each in self._training.frozen().items()}

    def mark(self) -> Mark:
        means = self._means
        return Mark() if means is None else means.mark()

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Goes around each inner step."""
        with self._inner_lock:
            yield
            if (device := self._training.device).type == "cuda":
                self._stepped = _cuda.mark(torch.cuda.current_stream(device))

    @contextlib.contextmanager
    def applying(self, arrival: Arrival) -> Iterator[None]:
        """Goes around each outer step."""
        with self._outer_lock:
            if (means := self._means) is not None:
                means.record(arrival)
            yield

    def _watch(self) -> None:
        while True:
            self._worker.pause(2 * BEAT_S)
            if not (topic := self._member.wanted_feed()):
                continue
            try:
                # The model may have moved to its device since this thread was started.
                with _cuda.on_device(self._training.device), contextlib.ExitStack() as opened:
                    opened.callback(setattr, self, "_means", None)
                    self._serve(topic, opened)
            except Stopped:
                raise
            except Exception as error:  # Training goes on, and joiners can get in without this.
                _log.warning("this peer cannot serve a joiner in the background: %s", error)
                while self._member.wanted_feed():
                    self._worker.pause(2 * BEAT_S)

    def _serve(self, topic: str, opened: contextlib.ExitStack) -> None:
        """A feed gets its copy of the state only once somebody has subscribed to it."""

        def open_feed(topic: str) -> Feed:
            self._worker.pause()
            feed = self._feeds.open(self._member, topic)
            return opened.enter_context(contextlib.closing(feed))

        fingerprints = {name: fingerprint(each) for name, each in self._frozen.items()}
        offer = Offer(secrets.randbits(62) + 1, self._outline, fingerprints)
        board, outer = open_feed(topic), self._training.outer
        board.append({TEXT: bytearray(to_bytes(tuple(offer)))})
        fills = {"frozen": self._fill_frozen} if fingerprints else {}
        fills |= {} if outer is None else {"inner": self._fill_inner}
        parts = [(open_feed(offer.topic(name)), fill) for name, fill in fills.items()]
        full: list[Feed] = []
        while self._member.wanted_feed():
            for feed, fill in parts:
                if not feed.revision and feed.is_wanted():
                    fill(feed)
            if self._means is not None and self._means.is_full:
                board.append({f"log {board.revision} is full": bytearray(1)})
                full.append(self._means.feed)
                self._means = None
            # It stays until its followers have read the board, or they would take it for lost.
            if full and not full[0].is_wanted():
                full.pop(0).close()
            if outer is not None:
                if self._means is None:
                    feed = open_feed(offer.topic(f"log {board.revision}"))
                    self._means = _MeanLog(feed, offer.key + board.revision, outer)
                self._tend(self._means, outer)
            self._worker.pause(BEAT_S)

    def _fill_frozen(self, feed: Feed) -> None:
        feed.append(Transit(self._frozen).arrays)

    def _fill_inner(self, feed: Feed) -> None:
        with self._inner_lock:
            if self._stepped is not None:
                self._stepped.synchronize()  # The last step may be on another stream.
            history = self._training.history  # First, since a load changes it last.
            packed = Packed({"optimiser": self._training.inner.state(), "history": history})
            feed.append({TEXT: bytearray(packed.text())} | Transit(packed.tensors).arrays)

    def _tend(self, means: _MeanLog, outer: Outer) -> None:
        if means.feed.revision:
            means.flush()
        elif means.feed.is_wanted():
            with self._outer_lock:
                means.feed.append(outer.shared())
