"""All-reduces among sites: Ferrule on its defaults in the worst order, the rivals at their best."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from entrants import Setting, mca, tuned
from lab import Lab, LabError
from wan_launch import Figures, Launch, Setup, iperf3_bits_per_s

SMALL = ", 4 B"  # Ends the names of the figures of the small call.


def forced(algorithm: str) -> Setting:
    return mca(algorithm, coll_tuned_use_dynamic_rules=1, coll_tuned_allreduce_algorithm=algorithm)


@dataclass(frozen=True)
class Library:
    name: str
    start: Callable[[Launch, Setting], Launch]
    large: Sequence[Setting]
    small: Sequence[Setting]
    tweaks: Sequence[Setting] = ()  # Each is tried on top of the fastest for the large call.


FERRULE = Library(
    "Ferrule",
    lambda launch, setting: launch.ferrule(*setting.flags),
    [Setting("defaults")],
    [Setting("defaults")],
)
GLOO = Library(
    "Gloo",
    lambda launch, setting: launch.gloo(*setting.flags),
    [tuned("chunked"), tuned("bcube"), tuned("halving")],
    [tuned("halving")],
)
OPENMPI = Library(
    "OpenMPI",
    lambda launch, setting: launch.mpi(*setting.flags, **parameters_of(setting)),
    [Setting("its own choice"), forced("ring"), forced("rabenseifner")],
    [forced("recursive_doubling")],
    [
        # A larger message waits for a round trip before the rest of it is sent.
        mca("4M eager", btl_tcp_eager_limit=4 << 20, btl_tcp_max_send_size=4 << 20),
        mca("4 links", btl_tcp_links=4),
    ],
)


def parameters_of(setting: Setting) -> dict[str, str]:
    return {name.removeprefix("OMPI_MCA_"): value for name, value in setting.environment}


class Sites:
    """Sites with so many hosts each. Every two have one link, which all their hosts share."""

    def __init__(self, *sizes: int) -> None:
        self.sites = [[f"s{site}h{n}" for n in range(size)] for site, size in enumerate(sizes)]
        self._best: dict[tuple[str, bool], Setting] = {}

    def trials(self, small: bool = False) -> list[Callable[[Setup], Figures]]:
        return [partial(self._trial, library, small) for library in (FERRULE, GLOO, OPENMPI)]

    def crossing(self, setup: Setup) -> Figures:
        """The least time in which the buffer can reach another site, at the rate of iperf3."""
        with self._lab(setup, sort=True) as lab:
            flags = ["--parallel=4", "--omit=1", "--time=3"]
            bits_per_s = iperf3_bits_per_s(lab, self.sites[0][0], self.sites[1][0], flags)
        # What was queued in the omitted second can make it read more than the link's rate.
        bits_per_s = min(bits_per_s, setup.shape.mbit_per_s * 1e6)
        return {
            "one crossing (s)": setup.bytes * 8 / bits_per_s + setup.shape.delay_ms / 1e3,
            "the link's delay (ms)": setup.shape.delay_ms,
        }

    @contextmanager
    def _lab(self, setup: Setup, sort: bool) -> Iterator[Lab]:
        """Its hosts are sorted by site, or else the sites take turns."""
        groups = self.sites if sort else itertools.zip_longest(*self.sites)
        hosts = [host for group in groups for host in group if host]
        with Lab([*hosts, "master"], setup.options.build / "bin") as lab:
            # The master is in the first site.
            for one, other in itertools.combinations(
                [[*self.sites[0], "master"], *self.sites[1:]], 2
            ):
                lab.link(one, other, setup.shape)
            yield lab

    def _seconds(self, library: Library, setting: Setting, small: bool, setup: Setup) -> float:
        if small:
            setting += Setting("", ("--same-clock",))
            setup = replace(setup, bytes=4)
        with self._lab(setup, sort=library is not FERRULE) as lab:
            report = library.start(Launch(lab, setup, setup.options.iters), setting).report()
        return float(report["time_us"]) / 1e6

    def _tune(self, library: Library, small: bool, setup: Setup) -> Setting:
        settings = library.small if small else library.large
        if len(settings) == 1:
            return settings[0]
        seconds: dict[Setting, float] = {}

        def best_with(candidates: Sequence[Setting]) -> Setting:
            for setting in candidates:
                try:
                    seconds[setting] = self._seconds(library, setting, small, setup)
                    outcome = f"{seconds[setting]:.3f} s"
                except LabError as error:
                    outcome = f"left out: {error}"
                print(f"{library.name}{SMALL * small}, {setting.label}: {outcome}", file=sys.stderr)
            if not seconds:
                raise LabError(f"{library.name} failed with every setting")
            return min(seconds, key=seconds.__getitem__)

        best = best_with(settings)
        return best if small else best_with([best + tweak for tweak in library.tweaks])

    def _trial(self, library: Library, small: bool, setup: Setup) -> Figures:
        """The first one tries every setting once, and the fastest runs in all rounds."""
        key = library.name, small
        if key not in self._best:
            self._best[key] = self._tune(library, small, setup)
        setting = self._best[key]
        seconds = self._seconds(library, setting, small, setup)
        if small:
            return {f"{library.name}{SMALL} (ms; {setting.label})": seconds * 1e3}
        return {f"{library.name} (s; {setting.label})": seconds}
