"""A barrier that names the ranks that do not come, and evicts none of them.

Every rank reports to rank 0, which waits for the timeout and then tells all who was missing. It is
made of messages, so it works also while a collective hangs.
"""

import time
from datetime import timedelta

import torch
from torch import Tensor

import ferrule
from ferrule.torch._fixed_group import FixedGroup
from ferrule.torch._messages import Message, transmit
from ferrule.torch._work import Work

# PyTorch's tags are below this.
_FIRST_TAG = 1 << 31


class MonitoredBarrier:
    def __init__(self, group: FixedGroup) -> None:
        self._group, self._passed = group, 0

    def _send(self, tensor: Tensor, rank: int, tag: int) -> Work:
        return transmit(self._group, Message(True, rank, tag, tensor))

    def _receive(self, tensor: Tensor, rank: int, tag: int) -> Work:
        return transmit(self._group, Message(False, rank, tag, tensor))

    def __call__(self, timeout: timedelta, wait_all_ranks: bool) -> None:
        # A tag of its own, so that a rank that came too late is not taken for one that is on time.
        tag = _FIRST_TAG + self._passed % _FIRST_TAG
        self._passed += 1
        missing = torch.zeros(self._group.size, dtype=torch.bool, device="cpu")
        if self._group.rank == 0:
            self._monitor(missing, tag, timeout)
        else:
            report = self._send(missing.new_empty(0), 0, tag)
            try:
                self._receive(missing, 0, tag).wait()
            finally:
                report.expire()
                report.finish()
        ranks = missing.nonzero().flatten().tolist()[: None if wait_all_ranks else 1]
        if ranks:
            # Programs look for Gloo's wording.
            raise ferrule.Timeout(
                f"{'Ranks' if wait_all_ranks else 'Rank'} {', '.join(map(str, ranks))} failed to "
                f"pass monitoredBarrier in {timeout // timedelta(milliseconds=1)} ms "
                f"({', '.join(self._group.names[rank] for rank in ranks)})"
            )

    def _monitor(self, missing: Tensor, tag: int, timeout: timedelta) -> None:
        deadline = time.monotonic() + timeout.total_seconds()
        others = range(1, self._group.size)
        reports = {rank: self._receive(missing.new_empty(0), rank, tag) for rank in others}
        for rank, report in reports.items():
            if not report.is_ready(max(deadline - time.monotonic(), 0)):
                report.expire()
            report.finish()
            missing[rank] = not report.is_success()
        verdicts = {rank: self._send(missing, rank, tag) for rank in others}
        for rank, verdict in verdicts.items():
            if not missing[rank]:
                verdict.finish()
