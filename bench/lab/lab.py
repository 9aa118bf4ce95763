#!/usr/bin/env python3
"""A wide-area network on one machine: hosts in network namespaces, joined by shaped links."""

import argparse
import contextlib
import itertools
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

PROGRAMS = Path(__file__).resolve().parents[2] / "build/bin"
SUBNETS = {"primary": "10.1.0", "backup": "10.2.0"}
MAX_HOSTS = 254

CONSOLE_HELP = """\
Commands, one a line on standard input. The lab is taken down when they end.
  run HOST COMMAND     run a shell command there; $a and $a_backup are the addresses of host a
  start HOST COMMAND   likewise, in the background
  wait                 until the started commands have ended
  cut N, restore N     the Nth link on the command line, counted from 1
  show                 the addresses, and what each link has carried"""


class LabError(Exception):
    """The lab, or a program in it, failed."""


class Unavailable(LabError):
    """This user or this machine cannot build a lab."""


@dataclass(frozen=True)
class Shape:
    """One direction of a link."""

    delay_ms: float = 0
    mbit_per_s: float = 0  # 0 is no limit.
    loss: float = 0

    def __post_init__(self) -> None:
        if not (0 <= self.delay_ms <= 60_000 and 0 <= self.loss <= 1):
            raise ValueError("a delay is from 0 to 60 s, and a loss from 0 to 100%")
        if not (self.mbit_per_s == 0 or 0.001 <= self.mbit_per_s <= 1e9):
            raise ValueError("a rate is at least 1 kbit, or 0 for no limit")


@dataclass(frozen=True)
class Link:
    ask: Callable[[str], str]
    lines: tuple[str, str]

    def cut(self) -> None:
        """Silently drops every packet from now on, and those on their way."""
        for line in self.lines:
            self.ask(f"cut {line}")

    def restore(self) -> None:
        for line in self.lines:
            self.ask(f"restore {line}")

    def carried_bytes(self) -> int:
        """Both directions together, headers included."""
        return sum(int(self.ask(f"count {line}").split()[0]) for line in self.lines)

    def dropped_bytes(self) -> int:
        return sum(int(self.ask(f"count {line}").split()[1]) for line in self.lines)


class Lab:
    """Hosts that all reach one another on each network, at full speed until `link` says otherwise.

    The switch holds the namespaces, and is the first process of a PID namespace in which all the
    lab's programs run. It ends when its pipe from this process closes, however that comes about,
    and the kernel then removes everything. One thread at a time may use a lab and its links.
    """

    def __init__(self, hosts: Iterable[str], programs: Path = PROGRAMS, seed: int = 1) -> None:
        self.hosts = list(dict.fromkeys(hosts))
        self.programs = programs.resolve()
        if len(self.hosts) > MAX_HOSTS:
            raise ValueError(f"a lab has at most {MAX_HOSTS} hosts")
        switch = self.programs / "ferrule-lab-switch"
        if not switch.exists():
            raise LabError(f"no {switch}: build it first")
        self._seeds = itertools.count(seed % 2**32 << 32)
        self._namespaces: dict[str, str] = {}
        self._processes: list[subprocess.Popen[str]] = []
        self._switch = subprocess.Popen(
            [*checked_unshare(), switch],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        try:
            for host in self.hosts:
                self._add_host(host)
            direct = self._add_line(Shape())
            for network in SUBNETS:
                self._route(self.hosts, self.hosts, network, direct)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._switch.returncode is None:
            self._switch.communicate()
        for process in self._processes:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()

    def address(self, host: str, network: str = "primary") -> str:
        if host not in self.hosts:
            raise ValueError(f"no host '{host}'")
        return f"{SUBNETS[network]}.{self.hosts.index(host) + 1}"

    def link(
        self,
        near: str | Sequence[str],
        far: str | Sequence[str],
        shape: Shape,
        *,
        back: Shape | None = None,
        network: str = "primary",
    ) -> Link:
        """Joins two hosts or regions, in place of any earlier link. A region's hosts share it."""
        near, far = ([side] if isinstance(side, str) else side for side in (near, far))
        if set(near) & set(far):
            raise ValueError("a host cannot be at both ends of a link")
        lines = self._add_line(shape), self._add_line(back or shape)
        self._route(near, far, network, lines[0])
        self._route(far, near, network, lines[1])
        return Link(self._ask, lines)

    def start(self, host: str, command: Sequence[object], **options: Any) -> subprocess.Popen[str]:
        """Takes the options of Popen. Killing the process that it returns kills the command."""
        self.address(host)
        held = f"/proc/{self._switch.pid}/ns"
        enter = ["nsenter", f"--net={self._namespaces[host]}", f"--pid={held}/pid_for_children"]
        if os.geteuid() != 0:
            enter += [f"--user={held}/user", "--preserve-credentials"]
        process = subprocess.Popen(
            [*enter, "setpriv", "--pdeathsig=KILL", *map(str, command)],
            **{"stdin": subprocess.DEVNULL, "text": True, **options},
        )
        self._processes.append(process)
        return process

    def run(self, host: str, command: Sequence[object], timeout_s: float = 60) -> str:
        """Returns the command's output, and raises LabError if it fails."""
        process = self.start(host, command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        return output_of(process, timeout_s)

    def start_master(self, host: str, *flags: str, **options: Any) -> str:
        """Starts `ferrule master`, and returns its address once it listens."""
        address = f"{self.address(host)}:48148"
        command = [self.programs / "ferrule", "master", "--listen", address, "--quiet"]
        self.start(
            host, [*command, "--founding-delay=0", *flags], stdout=subprocess.DEVNULL, **options
        )
        self.await_listener(host, 48148)
        return address

    def await_listener(self, host: str, port: int) -> None:
        listeners = ["ss", "-Hltn", f"sport = {port}"]
        wait_until(lambda: self.run(host, listeners), f"a listener at {host}:{port}", 10)

    def _ask(self, command: str) -> str:
        assert self._switch.stdin and self._switch.stdout
        with contextlib.suppress(BrokenPipeError):
            os.write(self._switch.stdin.fileno(), f"{command}\n".encode())
        if answer := str(self._switch.stdout.readline()):
            return answer.strip()
        raise LabError(f"the switch ended at '{command}'")

    def _add_host(self, host: str) -> None:
        self._namespaces[host] = self._ask("host")
        # Otherwise TCP sends small packets on a long path, and the switch pays for each.
        script = ["f=/proc/sys/net/ipv4/tcp_tso_rtt_log; [ ! -w $f ] || echo 24 >$f"]
        script.append("ip link set lo up")
        for network in SUBNETS:
            self._ask(f"port {network} {self.address(host, network)}")
            script.append(f"ip address add {self.address(host, network)}/24 dev {network}")
            script.append(f"ip link set {network} txqueuelen 10000 up")
        self.run(host, ["sh", "-ec", "\n".join(script)])

    def _add_line(self, shape: Shape) -> str:
        delay_ns, bits_per_s = round(shape.delay_ms * 1e6), shape.mbit_per_s * 1e6
        return self._ask(f"line {delay_ns} {bits_per_s} {shape.loss} {next(self._seeds)}")

    def _route(self, near: Sequence[str], far: Sequence[str], network: str, line: str) -> None:
        for one, other in itertools.product(near, far):
            self._ask(f"route {self.address(one, network)} {self.address(other, network)} {line}")


def checked_unshare() -> list[str]:
    """The command that the switch runs under. Raises Unavailable if a lab cannot be built."""
    for tool in ("unshare", "nsenter", "setpriv", "ip", "ss"):
        if not shutil.which(tool):
            raise Unavailable(f"the lab needs {tool}, from util-linux or iproute2")
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *as_root, "--net", "--pid", "--fork", "--kill-child"]
    trial = subprocess.run(
        [*unshare, "ip", "tuntap", "add", "mode", "tun"], capture_output=True, text=True
    )
    if trial.returncode != 0:
        raise Unavailable(
            f"the lab needs root, or user namespaces and /dev/net/tun: {trial.stderr.strip()}"
        )
    return unshare


def output_of(process: subprocess.Popen[str], timeout_s: float) -> str:
    """Waits for a process of `Lab.start`, and raises LabError unless it succeeds."""
    try:
        output, errors = process.communicate(timeout=timeout_s)
    except subprocess.TimeoutExpired:
        process.kill()
        raise LabError(f"a program did not end within {timeout_s} s") from None
    if process.returncode != 0:
        raise LabError((errors or output or f"exit status {process.returncode}").strip())
    return output


def wait_until(condition: Callable[[], object], what: str, timeout_s: float = 30) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise LabError(f"waited {timeout_s} s for {what}")
        time.sleep(0.005)


def quantity(text: str, units: dict[str, float]) -> float:
    match = re.fullmatch(r"(\d*\.?\d+)(.*)", text.lower())
    if not match or match[2] not in units:
        raise ValueError(f"'{text}' is not a number with one of the units {', '.join(units)}")
    return float(match[1]) * units[match[2]]


def parse_link(text: str) -> tuple[list[str], list[str], Shape, str]:
    ends, *settings = text.split(",")
    if not re.fullmatch(r"{0}(\+{0})*:{0}(\+{0})*".format(r"[a-z][a-z0-9]*"), ends):
        raise ValueError(f"'{ends}' is not like a:b or a+b:c+d, with names in lower case")
    near, far = (side.split("+") for side in ends.split(":"))
    values = {"delay": "0ms", "rate": "0mbit", "loss": "0%", "network": "primary"}
    for key, _, value in (setting.partition("=") for setting in settings):
        if key not in values:
            raise ValueError(f"unknown setting '{key}'; there are {', '.join(values)}")
        values[key] = value
    if values["network"] not in SUBNETS:
        raise ValueError(f"the networks are {' and '.join(SUBNETS)}")
    shape = Shape(
        quantity(values["delay"], {"us": 1e-3, "ms": 1, "s": 1e3}),
        quantity(values["rate"], {"kbit": 1e-3, "mbit": 1, "gbit": 1e3}),
        quantity(values["loss"], {"%": 0.01}),
    )
    return near, far, shape, values["network"]


def console(lab: Lab, links: dict[str, Link]) -> None:
    """Obeys standard input. In a script, the first command that fails is the last."""
    addresses = {host: lab.address(host) for host in lab.hosts}
    addresses |= {f"{host}_backup": lab.address(host, "backup") for host in lab.hosts}
    environment = os.environ | addresses | {"PATH": f"{lab.programs}:{os.environ['PATH']}"}
    started: list[subprocess.Popen[str]] = []
    interactive = sys.stdin.isatty()

    def finish(process: subprocess.Popen[str]) -> None:
        if process.wait() != 0:
            raise LabError(f"a command ended with status {process.returncode}")

    def obey(line: str) -> None:
        match line.split(maxsplit=2):
            case ["run", host, command]:
                stdin = None if interactive else subprocess.DEVNULL
                finish(lab.start(host, ["sh", "-c", command], env=environment, stdin=stdin))
            case ["start", host, command]:
                started.append(lab.start(host, ["sh", "-c", command], env=environment))
            case ["wait"]:
                while started:
                    finish(started.pop())
            case ["cut", number] if number in links:
                links[number].cut()
            case ["restore", number] if number in links:
                links[number].restore()
            case ["show"]:
                for name, address in sorted(addresses.items()):
                    print(f"${name} = {address}", flush=True)
                for number, link in links.items():
                    counts = f"carried {link.carried_bytes()}, dropped {link.dropped_bytes()}"
                    print(f"link {number}: {counts} bytes", flush=True)
            case _ if line and not line.startswith("#"):
                raise ValueError(f"cannot do '{line}'\n{CONSOLE_HELP}")

    with contextlib.suppress(EOFError):
        while True:
            try:
                obey(input("lab> " if interactive else "").strip())
            except (LabError, ValueError) as error:
                if not interactive:
                    raise
                print(error, file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=CONSOLE_HELP, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("links", nargs="+", metavar="LINK", help="as in a+b:c,delay=25ms,rate=2gbit,loss=0.1%%")
    add("--hosts", nargs="+", default=[], metavar="HOST", help="more hosts, on no shaped link")
    add("--seed", type=int, default=1, help="of the losses")
    add("--build", type=Path, default=PROGRAMS.parent, help="the build folder")
    options = parser.parse_args()
    try:
        plans = [parse_link(text) for text in options.links]
        hosts = [host for near, far, _, _ in plans for host in near + far] + options.hosts
        with Lab(hosts, options.build / "bin", options.seed) as lab:
            links = [lab.link(near, far, shape, network=on) for near, far, shape, on in plans]
            console(lab, {str(number): link for number, link in enumerate(links, 1)})
    except (LabError, ValueError) as error:
        sys.exit(f"lab.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
