#!/usr/bin/env python3
"""Measures Ferrule over the long, uneven and failing links of the lab."""

import argparse
import itertools
import json
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "lab"))

from compare import Spread, count, size
from lab import PROGRAMS, Lab, LabError, Link, Shape, output_of, wait_until
from model import Network, all_reduce_seconds

LAUNCH_TIMEOUT_S = 300
MIB = 1 << 20
PAIR = ["a", "b"]
# In the order of their ranks, so that every link of the first ring crosses between the regions.
SIX = ["east1", "west1", "east2", "west2", "east3", "west3"]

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
    """An in-place all-reduce benchmark, with one peer on each host."""

    def __init__(self, lab: Lab, setup: Setup, iterations: int, what: str = "all_reduce") -> None:
        self.lab, self.setup = lab, setup
        self.hosts = [host for host in lab.hosts if host != "master"]
        self.folder = tempfile.TemporaryDirectory(prefix="ferrule-wan-")
        self.results = Path(self.folder.name, "results.json")
        self.loop = [what, "--in-place", "-b", setup.bytes, "-e", setup.bytes]
        self.loop += ["--peers", len(self.hosts), "-w", 0, "-n", iterations, "-J", self.results]
        self.peers: list[subprocess.Popen[str]] = []

    def ferrule(
        self, *flags: str, secret: bool = False, backup: bool = False, **variables: str
    ) -> "Launch":
        environment = {k: v for k, v in os.environ.items() if not k.startswith("FERRULE_SECRET")}
        environment |= variables
        if secret:
            environment["FERRULE_SECRET"] = secrets.token_hex(16)
        insecure = [] if secret else ["--insecure"]
        master = self.lab.start_master("master", *insecure, env=environment)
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
        return report | report["results"][0].get("in_place", {})

    def _start(self, host: str, program: str, flags: Sequence[object], **options: Any) -> None:
        command = [self.lab.programs / program, *self.loop, *flags]
        options |= {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        self.peers.append(self.lab.start(host, command, **options))


def rates(name: str, setup: Setup, report: Any) -> Figures:
    """Each of two peers sends the whole size once."""
    return {
        f"{name}, first (Gbit/s)": setup.bytes * 8e-3 / report["first_us"],
        f"{name}, warm (Gbit/s)": setup.bytes * 8e-3 / report["time_us"],
    }


def iperf3(setup: Setup) -> Figures:
    with setup.lab(PAIR) as (lab, _):
        lab.start("b", ["iperf3", "--server"], stdout=subprocess.DEVNULL)
        lab.await_listener("b", 5201)
        flags = ["--bidir", "--parallel", setup.options.iperf_streams, "--omit=2", "--time=4"]
        end = json.loads(lab.run("a", ["iperf3", "-c", lab.address("b"), "--json", *flags]))["end"]
    ways = [end[key]["bits_per_second"] for key in ("sum_received", "sum_received_bidir_reverse")]
    return {"iperf3 (Gbit/s)": sum(ways) / 2e9}


def ferrule(name: str, setup: Setup, flags: Sequence[str] = (), secret: bool = False) -> Figures:
    with setup.lab(PAIR) as (lab, _):
        report = Launch(lab, setup, setup.options.iters).ferrule(*flags, secret=secret).report()
    return rates(name, setup, report)


def gloo(setup: Setup) -> Figures:
    with setup.lab(PAIR) as (lab, _):
        report = Launch(lab, setup, setup.options.iters).gloo(*setup.options.gloo_flags).report()
    return rates("Gloo", setup, report)


def regions(name: str, setup: Setup, flags: Sequence[str] = ()) -> Figures:
    with setup.lab(SIX) as (lab, _):
        report = Launch(lab, setup, setup.options.iters).ferrule(*flags).report()
    sides = [rank % 2 for rank in report["ring"]]
    figures = {
        f"crossings {name}": sum(side != sides[place - 1] for place, side in enumerate(sides)),
        f"all-reduce {name} (s)": report["time_us"] / 1e6,
    }
    if "optimize_ring" in report:
        figures["optimize_ring (s)"] = report["optimize_ring"]["time_us"] / 1e6
    return figures


@contextmanager
def mesh(peers: int, setup: Setup) -> Iterator[Lab]:
    """Every two hosts have a link of their own."""
    hosts = [f"h{index}" for index in range(peers)]
    with Lab([*hosts, "master"], setup.options.build / "bin") as lab:
        for one, other in itertools.combinations(hosts, 2):
            lab.link(one, other, setup.shape)
        yield lab


def late_death(name: str, setup: Setup, flags: Sequence[str] = ()) -> Figures:
    """One of four peers is killed when nine tenths of an ordinary operation's time have passed."""
    with mesh(4, setup) as lab:
        launch = Launch(lab, setup, setup.options.iters, "recovery")
        launch.ferrule("--moment", "0.9", *flags).peers.pop().wait(LAUNCH_TIMEOUT_S)
        [result] = launch.report()["results"]
    return {
        f"{name}, a tenth of the operation (ms)": result["ordinary"]["time_us"] / 1e4,
        f"{name}, after the death (ms)": result["recovery"]["time_us"] / 1e3,
    }


def against_model(peers: int, setup: Setup) -> Figures:
    network = Network(setup.shape.delay_ms / 1e3, setup.shape.mbit_per_s * 1e6 / 8)
    figures = {}
    for algorithm, bytes_ in (("doubling", 1024), ("ring", setup.bytes)):
        with mesh(peers, setup) as lab:
            launch = Launch(lab, replace(setup, bytes=bytes_), setup.options.iters)
            seconds = launch.ferrule(FERRULE_ALGO=algorithm).report()["time_us"] / 1e6
        predicted = all_reduce_seconds(algorithm, peers, bytes_, network)
        figures[f"{algorithm}, {peers} peers, measured over predicted"] = seconds / predicted
    return figures


def failover(setup: Setup) -> Figures:
    with setup.lab(PAIR) as (lab, primary):
        backup = lab.link("a", "b", setup.shape, network="backup")
        launch = Launch(lab, setup, setup.options.iters + 5).ferrule(backup=True)

        def time_to_carry(link: Link, bytes_: int) -> float | None:
            start, goal = time.monotonic(), link.carried_bytes() + bytes_
            wait_until(
                lambda: link.carried_bytes() >= goal or launch.has_ended(), "data", LAUNCH_TIMEOUT_S
            )
            return None if launch.has_ended() else time.monotonic() - start

        # An operation carries twice the size, so this is the middle of the first timed one.
        time_to_carry(primary, 3 * setup.bytes)
        primary.cut()
        stall_s = time_to_carry(backup, MIB)
        time_to_carry(backup, 2 * setup.bytes)
        primary.restore()
        return_s = time_to_carry(primary, MIB)
        report = launch.report()
    if stall_s is None or return_s is None:
        path = "backup" if stall_s is None else "repaired primary"
        raise LabError(f"the run ended before traffic moved to the {path}; try more --iters")
    return {
        "stall (s)": stall_s,
        "median all-reduce (s)": report["time_us"] / 1e6,
        "slowest all-reduce (s)": report["max_us"] / 1e6,
        "return after the repair (s)": return_s,
        "failovers": report["failovers"],
        "attempts": report["attempts"],
    }


@dataclass(frozen=True)
class Scenario:
    shape: Shape
    bytes: int
    trials: list[Callable[[Setup], Figures]]
    ratios: list[tuple[str, str]] = field(default_factory=list)  # Figures, less their units.


LONG_LINK = Shape(delay_ms=25, mbit_per_s=2000)
SCENARIOS = {
    "long": Scenario(
        LONG_LINK,
        256 * MIB,
        [iperf3, partial(ferrule, "Ferrule"), gloo],
        [
            ("Ferrule, first", "iperf3"),
            ("Ferrule, warm", "iperf3"),
            ("Ferrule, first", "Gloo, first"),
            ("Ferrule, warm", "Gloo, warm"),
        ],
    ),
    "encrypted": Scenario(
        LONG_LINK,
        256 * MIB,
        [
            partial(ferrule, "no secret"),
            partial(ferrule, "encrypted", secret=True),
            partial(ferrule, "authenticated", flags=["--no-encrypt"], secret=True),
        ],
        [(f"{name}, warm", "no secret, warm") for name in ("encrypted", "authenticated")],
    ),
    "regions": Scenario(
        Shape(delay_ms=25, mbit_per_s=500),
        32 * MIB,
        [partial(regions, "before"), partial(regions, "after", flags=["--optimize-ring"])],
        [("all-reduce before", "all-reduce after")],
    ),
    "model": Scenario(
        Shape(delay_ms=5, mbit_per_s=50),
        4 * MIB,
        [partial(against_model, peers) for peers in (2, 4, 8, 16)],
    ),
    "failover": Scenario(Shape(delay_ms=5, mbit_per_s=1000), 256 * MIB, [failover]),
    "resume": Scenario(
        Shape(delay_ms=5, mbit_per_s=500),
        128 * MIB,
        [partial(late_death, "resume", flags=["--resume"]), partial(late_death, "retry")],
    ),
    "lending": Scenario(
        Shape(mbit_per_s=2000),
        64 * MIB,
        [partial(ferrule, "lent"), partial(ferrule, "copied", flags=["--zero-copy", "never"])],
        [("lent, warm", "copied, warm")],
    ),
    "quantize": Scenario(
        Shape(mbit_per_s=1000),
        64 * MIB,
        [
            partial(ferrule, "float32"),
            *(partial(ferrule, codec, flags=["--quantize", codec]) for codec in ("int8", "int4")),
        ],
        [(f"{codec}, warm", "float32, warm") for codec in ("int8", "int4")],
    ),
}


def measure(scenario: Scenario, setup: Setup) -> dict[str, list[float]]:
    """Every figure and ratio, with its value in each round."""
    rounds: dict[str, list[float]] = {}
    for round_ in range(setup.options.rounds):
        figures: Figures = {}
        # Back and forth, so that a drift in the machine's speed favours nobody.
        for trial in reversed(scenario.trials) if round_ % 2 else scenario.trials:
            figures |= trial(setup)
        bare = {name.partition(" (")[0]: value for name, value in figures.items()}
        figures |= {f"{a} / {b}": bare[a] / bare[b] for a, b in scenario.ratios}
        for name, value in figures.items():
            rounds.setdefault(name, []).append(value)
        print(f"round {round_ + 1} of {setup.options.rounds} done", file=sys.stderr)
    return rounds


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("scenario", type=str.lower, choices=SCENARIOS)
    add("--size", type=size, help="in bytes; None goes by the scenario")
    add("--rounds", type=count, default=5, help="launches of each program")
    add("--iters", type=count, default=3, help="warm operations in a launch")
    add("--iperf-streams", type=count, default=16, help="in each direction")
    add("--ferrule-flags", type=shlex.split, default="", help="for ferrule-bench")
    add("--gloo-flags", type=shlex.split, default="--segment 64M", help="for ferrule-bench-gloo")
    add("--build", type=Path, default=PROGRAMS.parent, help="folder")
    add("--json", type=argparse.FileType("w"), help="file for the results")
    options = parser.parse_args()
    if options.size is not None and options.size < MIB:
        parser.error("--size must be 1M or more")
    if options.scenario == "long" and not (options.build / "bin/ferrule-bench-gloo").exists():
        parser.error("no ferrule-bench-gloo: build with -DFERRULE_BUILD_COMPARISON=ON")
    return options


def main() -> None:
    options = parse_options()
    scenario = SCENARIOS[options.scenario]
    setup = Setup(scenario.shape, options.size or scenario.bytes, options)
    try:
        rounds = measure(scenario, setup)
    except LabError as error:
        sys.exit(f"wan.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    link = f"{2 * setup.shape.delay_ms:g} ms round trip, {setup.shape.mbit_per_s:g} Mbit/s"
    print(f"{options.scenario}: {link}, {setup.bytes / MIB:g} MiB; median (min-max) of the rounds")
    for name, values in rounds.items():
        print(f"{name:{max(map(len, rounds))}}  {Spread.of(values).text(2)}")
    if options.json:
        figures = {name: asdict(Spread.of(v)) | {"rounds": v} for name, v in rounds.items()}
        heading = {"scenario": options.scenario, "link": asdict(setup.shape), "bytes": setup.bytes}
        with options.json as file:
            json.dump(heading | {"figures": figures}, file, indent=2)


if __name__ == "__main__":
    main()
