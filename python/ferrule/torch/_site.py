"""The shards of one site: how they vote, and how the loss of one takes all of them out."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import ferrule

_BEAT_S = 0.2
# The options that say how to reach the master. The others are about links between sites.
_TETHER_OPTIONS = (
    "connect_timeout",
    "peer_timeout",
    "master_timeout",
    "secret",
    "secret_file",
    "interface",
    "name",
)


class Site:
    """Without a process group, a site of one shard."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._group, self._device = group, device
        self.shard = 0 if group is None else group.rank()
        self.shards = 1 if group is None else group.size()

    def vote(self, *values: int) -> list[list[int]]:
        """The values of every shard. It raises if one of them has died."""
        if self.shards == 1:
            return [list(values)]
        own = torch.tensor(values, dtype=torch.int64, device=self._device)
        votes = [torch.empty_like(own) for _ in range(self.shards)]
        dist.all_gather(votes, own, group=self._group)
        return torch.stack(votes).tolist()

    def mean(self, value: float) -> float:
        """Over the shards."""
        bits = self.vote(np.float64(value).view(np.int64).item())
        return float(np.array(bits, np.int64).view(np.float64).mean())


class Tether:
    """A group of the site's own shards, which does nothing but notice that one is lost.

    The others are then stuck in one of PyTorch's collectives, for as long as its timeout, while
    their heartbeats go on. Without this the other sites would wait for them as well.
    """

    def __init__(
        self,
        master: str | None,
        name: str,
        site: Site,
        options: dict[str, Any],
        on_break: Callable[[], None],
    ) -> None:
        chosen = {key: options[key] for key in _TETHER_OPTIONS if key in options}
        self._communicator = ferrule.Communicator.join(
            master,
            group=name,
            min_peers=site.shards,
            port=0,
            join_timeout=60,
            call_timeout=float("inf"),
            **chosen,
        )
        self._cut = threading.Event()
        self._watcher = threading.Thread(
            target=self._watch, args=(on_break,), name="ferrule-tether", daemon=True
        )
        self._watcher.start()

    def _watch(self, on_break: Callable[[], None]) -> None:
        try:
            while not self._cut.wait(_BEAT_S):
                self._communicator.barrier()
        except ferrule.Error:
            pass
        self._communicator.abort()
        on_break()

    def cut(self) -> None:
        """Calls `on_break` on every shard, and here before it returns."""
        self._cut.set()
        self._communicator.abort()
        self._watcher.join()
