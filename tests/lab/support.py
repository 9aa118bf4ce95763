"""What the lab's tests share. PROGRAMS names the programs' folder, and PYTHONPATH bench/lab/."""

import json
import os
import select
import subprocess
import sys
import unittest
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lab import Lab, Link, Unavailable, checked_unshare, wait_until

PROGRAMS = Path(os.environ["PROGRAMS"])
SKIPPED = 77
TIMEOUT_S = 60
MIB = 1 << 20


class Talker:
    """A program on a host, which answers each line that it is told with a line of JSON."""

    def __init__(self, lab: Lab, host: str, command: Sequence[object]) -> None:
        self.host = host
        self.process = lab.start(host, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def tell(self, line: str) -> None:
        print(line, file=self.process.stdin, flush=True)

    def has_answered(self, patience_s: float = 0) -> bool:
        return bool(select.select([self.process.stdout], [], [], patience_s)[0])

    def answer(self) -> Any:
        assert self.has_answered(TIMEOUT_S), f"no answer from {self.host}"
        line = self.process.stdout.readline()
        assert line, f"the program on {self.host} ended"
        return json.loads(line)

    def ask(self, line: str) -> Any:
        self.tell(line)
        return self.answer()


class LabTest(unittest.TestCase):
    def lab(self, hosts: Iterable[str], seed: int = 1, **homes: Sequence[str]) -> Lab:
        return self.enterContext(Lab(hosts, PROGRAMS, seed, homes))


def ask_all(peers: Sequence[Talker], command: str) -> list[Any]:
    for peer in peers:
        peer.tell(command)
    return [peer.answer() for peer in peers]


class GroupTest(LabTest):
    """With peer.cpp on the hosts."""

    def join(
        self,
        lab: Lab,
        *flags: str,
        backup: bool = False,
        each: int = 1,
        master_flags: Sequence[str] = (),
        hosts: Sequence[str] = (),
    ) -> list[Talker]:
        """`each` peers on each of `hosts`, or of all but "master", ranked in that order."""
        self.master = lab.start_master("master", "--insecure", *master_flags)
        hosts = [host for host in hosts or lab.hosts if host != "master" for _ in range(each)]
        peers = []
        for rank, host in enumerate(hosts):
            own: list[object] = ["--peers", len(hosts), "--rank-key", rank]
            own += ["--backup", lab.address(host, "backup")] if backup else []
            peers.append(self.start_peer(lab, host, *flags, *own))
        self.assertEqual([p.answer() for p in peers], [{"rank": r} for r in range(len(hosts))])
        return peers

    def start_peer(self, lab: Lab, host: str, *flags: object) -> Talker:
        command = [PROGRAMS / "ferrule-lab-peer", "--master", self.master, "--name", host]
        return Talker(lab, host, [*command, *flags])

    def status(self, lab: Lab) -> Any:
        command = [PROGRAMS / "ferrule", "status", "--master", self.master, "--json"]
        return json.loads(lab.run("master", command))

    def assert_group(self, lab: Lab, members: Iterable[str], departed: Iterable[str] = ()) -> None:
        """As the master sees it."""
        status = self.status(lab)
        for key, names in ("peers", members), ("departures", departed):
            self.assertEqual([row["name"] for row in status[key]], list(names), status)

    def begin_call(self, peers: Sequence[Talker], link: Link) -> None:
        """Starts an all-reduce, and returns while it is under way on that link, which is slow."""
        goal = link.carried_bytes() + MIB
        for peer in peers:
            peer.tell(f"all_reduce {8 * MIB}")
        wait_until(lambda: link.carried_bytes() > goal, "the call to be under way")

    def assert_right(self, answers: Sequence[Any], attempts: int | None = 1) -> None:
        for answer in answers:
            self.assertNotIn("error", answer)
            self.assertEqual((answer["wrong"], answer["peers"]), (0, len(answers)))
            if attempts is not None:
                self.assertEqual(answer["attempts"], attempts)

    def all_reduce(self, peers: Sequence[Talker], size: int) -> list[Any]:
        answers = ask_all(peers, f"all_reduce {size}")
        self.assert_right(answers)
        return answers


def main() -> None:
    try:
        checked_unshare()
    except Unavailable as error:
        print(f"Skipped: {error}")
        sys.exit(SKIPPED)
    unittest.main()
