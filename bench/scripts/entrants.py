"""How compare.py starts each library, and the settings that it tries for each."""

import argparse
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

LIBRARIES = ["ferrule", "mpi", "gloo", "raw", "floor"]
# These need a Python with their packages, and run only when they are asked for.
PYTHON_LIBRARIES = ["pccl", "torch"]

# OpenMPI's name for each collective, and the algorithms tried beside its own choice.
# A star marks those that take a segment size.
MPI_ALGORITHMS = {
    "all_reduce": "allreduce recursive_doubling ring segmented_ring* rabenseifner",
    "all_gather": "allgather bruck recursive_doubling ring neighbor",
    "reduce_scatter": "reduce_scatter recursive_halving ring butterfly",
    "broadcast": "bcast basic_linear pipeline* binomial scatter_allgather_ring",
    "reduce": "reduce linear pipeline* binomial* rabenseifner",
    "gather": "gather basic_linear binomial linear_sync",
    "scatter": "scatter basic_linear binomial linear_nb",
    "all_to_all": "alltoall linear pairwise modified_bruck linear_sync",
    "scan": "scan linear recursive_doubling",
    "sendrecv": "sendrecv",
    "barrier": "barrier linear recursive_doubling bruck tree",
}
COLLECTIVES = [*MPI_ALGORITHMS, "ddp"]

# Between two peers: the bytes sent each way, for each byte of the size.
RAW_TRAFFIC = {
    "all_reduce": 1,
    "sendrecv": 1,
    "all_gather": 0.5,
    "reduce_scatter": 0.5,
    "all_to_all": 0.5,
}


@dataclass(frozen=True)
class Problem:
    collective: str
    peers: int
    bytes: int


@dataclass(frozen=True)
class Setting:
    label: str
    flags: tuple[str, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()

    def __add__(self, other: "Setting") -> "Setting":
        return Setting(
            ", ".join(filter(None, (self.label, other.label))),
            self.flags + other.flags,
            self.environment + other.environment,
        )


@dataclass(frozen=True)
class Entrant:
    """One row of the table."""

    library: str
    command: tuple[str, ...]
    settings: tuple[Setting, ...]
    tweaks: tuple[Setting, ...] = ()  # Each is tried on top of the fastest setting.
    variant: str = ""  # Two of Ferrule's rows are compared only if this is the same.


PINNED = Setting("pinned", ("--pin",))

IN_PLACE = Setting("in-place", ("--in-place",))
RESUME = IN_PLACE + Setting("resume", ("--resume",))
# Ferrule's rows.
VARIANTS = {
    "in-place": IN_PLACE,
    "no-restore": IN_PLACE + Setting("no restore", ("--no-restore",)),
    "out-of-place": Setting("out-of-place", ("--out-of-place",)),
    "resume": RESUME,
    "shared-buffers": RESUME + Setting("shared buffers", ("--shared-buffers",)),
    "epoll": IN_PLACE + Setting("epoll", (), (("FERRULE_ENGINE", "epoll"),)),
    "encrypted": IN_PLACE + Setting("TLS", (), (("FERRULE_SECRET", secrets.token_hex(16)),)),
}


def program_of(library: str, build: Path) -> Path:
    suffix = "" if library == "ferrule" else f"-{library}"
    return build.resolve() / "bin" / f"ferrule-bench{suffix}"


def command_of(library: str, problem: Problem, build: Path) -> tuple[str, ...]:
    sizes = ("-b", str(problem.bytes), "-e", str(problem.bytes))
    program = (str(program_of(library, build)), problem.collective, *sizes)
    if library != "mpi":
        return (*program, "--peers", str(problem.peers))
    launcher = ("mpirun", "--allow-run-as-root", "--oversubscribe")
    return (*launcher, "-n", str(problem.peers), *program)


def ferrule(
    name: str, transport: str, problem: Problem, options: argparse.Namespace
) -> list[Entrant]:
    variants = [VARIANTS[variant] for variant in options.variants]
    if problem.collective != "all_reduce":
        variants = [variant for variant in variants if "--resume" not in variant.flags]
    if problem.collective in ("sendrecv", "barrier"):
        variants = [VARIANTS["out-of-place"]]
    common = Setting("", (*options.ferrule_flags,), (("FERRULE_TRANSPORT", transport),))
    command = command_of("ferrule", problem, options.build)
    return [Entrant(name, command, (common + each,), (), each.label) for each in variants]


def mca(label: str, **parameters: object) -> Setting:
    variables = ((f"OMPI_MCA_{key}", str(value)) for key, value in parameters.items())
    return Setting(label, (), tuple(variables))


def mpi(problem: Problem, build: Path, shared_memory: bool) -> Entrant:
    # With more processes than cores, one that spins keeps the one it waits for off the core.
    crowded = problem.peers > len(os.sched_getaffinity(0))
    common = mca(
        "",
        pml="ob1",
        btl="vader,self" if shared_memory else "tcp,self",
        btl_tcp_if_include="lo",
        oob_tcp_if_include="lo",
        mpi_yield_when_idle=int(crowded),
        rmaps_base_mapping_policy="core",
        hwloc_base_binding_policy="core:overload-allowed",
    )
    settings = [common + Setting("default")]
    name, *algorithms = MPI_ALGORITHMS[problem.collective].split()
    key = f"coll_tuned_{name}_algorithm"
    for starred in algorithms:
        algorithm = starred.rstrip("*")
        forced = mca(algorithm, coll_tuned_use_dynamic_rules=1, **{key: algorithm})
        if algorithm == starred:
            settings.append(common + forced)
            continue
        for kib in (256, 1024):
            segments = mca(f"{kib}K segments", **{f"{key}_segmentsize": kib << 10})
            settings.append(common + forced + segments)
    tweaks = (
        mca("unbound", hwloc_base_binding_policy="none"),
        mca("no single copy", btl_vader_single_copy_mechanism="none")
        if shared_memory
        else mca("1M eager", btl_tcp_eager_limit=1 << 20, btl_tcp_max_send_size=1 << 20),
    )
    return Entrant("OpenMPI", command_of("mpi", problem, build), (*settings,), tweaks)


def tuned(algorithm: str, segment: str = "") -> Setting:
    setting = Setting(algorithm, ("--algorithm", algorithm))
    segments = Setting(f"{segment} segments", ("--segment", segment))
    return setting + segments if segment else setting


def gloo(problem: Problem, build: Path) -> Entrant:
    rings = tuple(tuned("ring", segment) for segment in ("256K", "1M", "4M"))
    settings = {
        "all_reduce": (*rings, tuned("bcube"), tuned("chunked"), tuned("halving")),
        "reduce_scatter": (*rings, tuned("halving")),
        "reduce": rings,
    }.get(problem.collective, (Setting("default"),))
    return Entrant("Gloo", command_of("gloo", problem, build), settings, (PINNED,))


def raw(problem: Problem, build: Path) -> Entrant:
    traffic = int(problem.bytes * RAW_TRAFFIC[problem.collective])
    command = command_of("raw", Problem("sendrecv", 2, traffic), build)
    settings = tuple(
        tuned(algorithm, segment)
        for algorithm in ("threads", "poll", "spin")
        for segment in ("256K", "1M")
    )
    small_buffer = Setting("512K buffer", ("--socket-buffer", "512K"))
    return Entrant("raw", command, settings, (PINNED, small_buffer))


def floor(problem: Problem, build: Path, name: str, *algorithms: str) -> Entrant:
    settings = tuple(tuned(way, segment) for way in algorithms for segment in ("256K", "512K"))
    return Entrant(name, command_of("floor", problem, build), settings, (PINNED,))


def python_command(python: str, library: str, problem: Problem) -> tuple[str, ...]:
    program = str(Path(__file__).with_name("python_peers.py"))
    sizes = ("-b", str(problem.bytes), "--peers", str(problem.peers))
    return (python, program, library, problem.collective, *sizes)


def pccl(problem: Problem, python: str) -> Entrant:
    """One of its operations uses one connection, so several parts at once can be faster."""
    settings = (Setting(f"{parts} parts", ("--parts", str(parts))) for parts in (1, 4, 16))
    return Entrant("PCCL", python_command(python, "pccl", problem), tuple(settings))


def through_torch(problem: Problem, python: str) -> list[Entrant]:
    tcp = (("FERRULE_TRANSPORT", "tcp"), ("GLOO_SOCKET_IFNAME", "lo"))
    ours = python_command(python, "ferrule", problem)
    theirs = (Setting("default", (), tcp), Setting("pinned", ("--pin",), tcp))
    return [
        Entrant("Ferrule", ours, (Setting("default", (), tcp),), variant="default"),
        Entrant("Ferrule", ours, (Setting("restore", ("--restore",), tcp),), variant="restore"),
        Entrant("Gloo", python_command(python, "gloo", problem), theirs),
    ]


def entrants_for(problem: Problem, options: argparse.Namespace) -> list[Entrant]:
    """Those of the chosen libraries that have this collective on this transport."""
    if "torch" in options.libraries:
        return through_torch(problem, options.python)
    tcp = not options.shared_memory
    entrants = []
    if "ferrule" in options.libraries:
        entrants += ferrule("Ferrule", "tcp" if tcp else "auto", problem, options)
        entrants += [] if tcp else ferrule("Ferrule TCP", "tcp", problem, options)
    if "mpi" in options.libraries:
        entrants.append(mpi(problem, options.build, options.shared_memory))
    if "gloo" in options.libraries and tcp and problem.collective != "scan":
        entrants.append(gloo(problem, options.build))
    if "pccl" in options.libraries and tcp and problem.collective == "all_reduce":
        entrants.append(pccl(problem, options.python))
    has_ceiling = tcp and problem.peers == 2 and problem.collective in RAW_TRAFFIC
    if "raw" in options.libraries and has_ceiling:
        entrants.append(raw(problem, options.build))
    if "floor" in options.libraries and problem.peers == 2 and problem.collective == "all_reduce":
        ways = {"floor": ("send", "splice")} if tcp else {"pull": ("pull",), "mapped": ("mapped",)}
        entrants += [floor(problem, options.build, name, *each) for name, each in ways.items()]
    return entrants
