"""How wan.py starts each library's benchmark, and iperf3, on the hosts of a lab."""

import argparse
import json
import os
import secrets
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab import Lab, Link, Shape, output_of, wait_until
from openmpi import start_mpirun

LAUNCH_TIMEOUT_S = 300
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}

Figures = dict[str, float]


@dataclass(frozen=True)
class Setup:
    shape: Shape
    bytes: int
    options: argparse.Namespace

    @contextmanager
    def lab(self, hosts: Sequence[str]) -> Iterator[tuple[Lab, Link]]:
        """A fresh one, so that TCP remembers nothing. The hosts are on alternate sides."""
        with Lab([*hosts, "master"], self.options.build / "bin") as lab:
            yield lab, lab.link(hosts[::2], hosts[1::2], self.shape)


class Launch:
    """A benchmark, in place if it can be, with one peer on each host and ranked in their order."""

    def __init__(self, lab: Lab, setup: Setup, iterations: int, what: str = "all_reduce") -> None:
        self.lab, self.setup = lab, setup
        self.hosts = [host for host in lab.hosts if host != "master"]
        self.folder = tempfile.TemporaryDirectory(prefix="ferrule-wan-")
        self.results = Path(self.folder.name, "results.json")
        self.loop = [what, "-b", setup.bytes, "-e", setup.bytes]
        self.loop += [] if what == "sendrecv" else ["--in-place"]
        self.loop += ["--peers", len(self.hosts), "-w", 0, "-n", iterations, "-J", self.results]
        self.peers: list[subprocess.Popen[str]] = []

    def ferrule(
        self,
        *flags: str,
        secret: bool = False,
        backup: bool = False,
        master_flags: Sequence[str] = (),
        **variables: str,
    ) -> "Launch":
        environment = {k: v for k, v in os.environ.items() if not k.startswith("FERRULE_SECRET")}
        environment |= variables
        if secret:
            environment["FERRULE_SECRET"] = secrets.token_hex(16)
        insecure = [] if secret else ["--insecure"]
        master = self.lab.start_master("master", *insecure, *master_flags, env=environment)
        for rank, host in enumerate(self.hosts):
            own = ["--master", master, "--rank-key", rank, *self.setup.options.ferrule_flags]
            own += ["--backup", self.lab.address(host, "backup")] if backup else []
            self._start(host, "ferrule-bench", [*own, *flags], env=environment)
        return self

    def gloo(self, *flags: str) -> "Launch":
        for rank, host in enumerate(self.hosts):
            own = ["--store", self.folder.name, "--rank", rank, "--address", self.lab.address(host)]
            self._start(host, "ferrule-bench-gloo", [*own, *flags])
        return self

    def mpi(self, *flags: str, **parameters: object) -> "Launch":
        command = [self.lab.programs / "ferrule-bench-mpi", *self.loop, *flags]
        folder = Path(self.folder.name)
        self.peers.append(
            start_mpirun(self.lab, "master", self.hosts, command, folder, parameters, **QUIET)
        )
        return self

    def has_ended(self) -> bool:
        return any(peer.poll() is not None for peer in self.peers)

    def report(self) -> Any:
        """Waits for the benchmark's JSON, and adds the only measurement in it to the top level."""
        with self.folder:
            wait_until(self.has_ended, "the benchmark", LAUNCH_TIMEOUT_S)
            # A peer that failed comes first, as the others may be waiting for it.
            for peer in sorted(self.peers, key=lambda peer: not peer.poll()):
                output_of(peer, LAUNCH_TIMEOUT_S)
            report = json.loads(self.results.read_text())
        result = report["results"][0]
        return report | result.get("in_place", result.get("out_of_place", {}))

    def _start(self, host: str, program: str, flags: Sequence[object], **options: Any) -> None:
        command = [self.lab.programs / program, *self.loop, *flags]
        self.peers.append(self.lab.start(host, command, **QUIET, **options))


def iperf3_bits_per_s(lab: Lab, client: str, server: str, flags: Sequence[object]) -> float:
    """What arrives, and with `--bidir` the mean of the two directions."""
    lab.start(server, ["iperf3", "--server"], stdout=subprocess.DEVNULL)
    lab.await_listener(server, 5201)
    command = ["iperf3", "--client", lab.address(server), "--json", *flags]
    end = json.loads(lab.run(client, command))["end"]
    return statistics.fmean(
        way["bits_per_second"] for key, way in end.items() if key.startswith("sum_received")
    )
