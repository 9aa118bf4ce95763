"""The benchmark programs as their users run them. PROGRAMS names their folder."""

import json
import os
import select
import shlex
import signal
import socket
import subprocess
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

PROGRAMS = Path(os.environ["PROGRAMS"])
TIMEOUT_S = 60
BOTH = ["out_of_place", "in_place"]

# For 3 peers and 1200 bytes of float32: the count, and bus over algorithm bandwidth.
SHAPES = {
    "all_reduce": (300, 4 / 3),
    "all_gather": (100, 2 / 3),
    "reduce_scatter": (100, 2 / 3),
    "broadcast": (300, 1),
    "reduce": (300, 1),
    "gather": (100, 2 / 3),
    "scatter": (100, 2 / 3),
    "all_to_all": (100, 2 / 3),
    "scan": (300, 1),
    "sendrecv": (300, 1),
}


def run(arguments: str, program: str = "ferrule-bench") -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [*shlex.split(program), *shlex.split(arguments)],
        env=os.environ | {"PATH": f"{PROGRAMS}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_S,
        check=False,
    )


class Test(unittest.TestCase):
    def results(self, arguments: str, program: str = "ferrule-bench") -> Any:
        return self.report(arguments, program)["results"]

    def report(self, arguments: str, program: str = "ferrule-bench") -> Any:
        with tempfile.NamedTemporaryFile() as file:
            done = run(f"-n 2 -w 0 -J {file.name} {arguments}", program)
            self.assertEqual(done.returncode, 0, done.stdout + done.stderr)
            return json.load(file)

    def start(self, program: str, arguments: str) -> subprocess.Popen[str]:
        process = subprocess.Popen(
            [PROGRAMS / program, *shlex.split(arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def assert_refused(self, arguments: str, cause: str, prefix: str = "") -> None:
        done = run(arguments, f"{prefix} ferrule-bench")
        self.assertGreater(done.returncode, 0)
        self.assertIn(cause, done.stderr)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


class Runs(Test):
    def test_every_collective(self) -> None:
        for name, (count, bus_factor) in SHAPES.items():
            with self.subTest(name):
                row = self.results(f"{name} --peers 3 -b 1200 -e 1200 -r all")[-1]
                self.assertEqual((row["bytes"], row["count"]), (1200, count))
                self.assertEqual("in_place" in row, name != "sendrecv")
                for got in (row[key] for key in BOTH if key in row):
                    self.assertEqual(got["wrong"], 0)
                    self.assertAlmostEqual(got["algbw"], 1.2 / got["time_us"])
                    self.assertAlmostEqual(got["busbw"] / got["algbw"], bus_factor)

    def test_barrier_has_one_row(self) -> None:
        (row,) = self.results("barrier -b 4 -e 1M -f 2")
        self.assertEqual(row["bytes"], 0)
        self.assertGreater(row["out_of_place"]["time_us"], 0)

    def test_every_type_and_op(self) -> None:
        rows = self.results("all_reduce --peers 3 -e 1000 -d all -o ALL")
        self.assertEqual(len({(row["type"], row["op"]) for row in rows}), 8 * 8 + 4 * 6)

    def test_sizes(self) -> None:
        for flags, sizes in {
            "-b 0 -e 16 -f 4": [0, 1, 4, 16],
            "-b 1k -e '3 KB' -i 1KiB": [1024, 2048, 3072],
            "--minbytes 0.5M --maxbytes 1mib --stepfactor 2": [1 << 19, 1 << 20],
        }.items():
            rows = self.results(f"all_reduce -d int8 {flags}")
            self.assertEqual([row["bytes"] for row in rows], sizes)

    def test_options_and_other_spellings(self) -> None:
        flags = "--in-place --no-restore --reactors 2 --zero-copy Never --pin -c 0"
        (row,) = self.results(f"AllReduce -e 1M -d HALF -o Avg {flags}")
        self.assertEqual((row["type"], row["op"]), ("float16", "avg"))
        self.assertNotIn("out_of_place", row)
        self.assertIsNone(row["in_place"]["wrong"])

    def test_quantize(self) -> None:
        for name in ("all_reduce", "reduce_scatter", "all_gather"):
            (row,) = self.results(f"{name} --peers 3 -e 30K --quantize Int8 --stochastic")
            self.assertEqual(row["in_place"]["wrong"], 0)
            self.assertTrue(0 < row["in_place"]["relative_error"] < 0.02)

    def test_network_flags(self) -> None:
        with tempfile.NamedTemporaryFile() as trace:
            flags = f"--streams 3 --checksums --no-encrypt --optimize-ring --trace {trace.name}"
            program = "env FERRULE_TRANSPORT=tcp ferrule-bench"
            report = self.report(f"all_reduce --peers 3 -e 4M {flags}", program)
            self.assertTrue(json.loads(Path(trace.name).read_text()))
        self.assertCountEqual(report["ring"], range(3))
        self.assertGreater(report["optimize_ring"]["time_us"], 0)
        self.assertEqual((report["failovers"], report["attempts"]), (0, 1))
        self.assertGreater(report["results"][0]["in_place"]["first_us"], 0)

    def test_sync(self) -> None:
        (row,) = self.results("sync --peers 3 -b 3M")
        moved = [row[step]["bytes_moved"] for step in ("unchanged", "one_bit", "catch_up")]
        self.assertEqual((moved, row["wrong"]), ([0, 1 << 20, 3 << 20], 0))

    def test_table(self) -> None:
        lines = run("reduce -e 4K -r 1 -o max").stdout.splitlines()
        (row,) = (line.split() for line in lines if not line.startswith("#"))
        self.assertEqual(row[:5], ["4096", "1024", "float32", "max", "1"])
        self.assertEqual(row[8::4], ["0", "0"])
        self.assertIn("# Out of bounds values : 0 OK", lines)


class Processes(Test):
    def start_long_run(self) -> tuple[subprocess.Popen[str], list[int]]:
        """Returns the parent and a descriptor for each child, the master first."""
        parent = self.start("ferrule-bench", "all_reduce -e 64K -n 1000000")
        assert parent.stdout is not None
        parent.stdout.readline()
        pids = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text()
        children = [os.pidfd_open(int(pid)) for pid in pids.split()]
        self.assertEqual(len(children), 3)
        return parent, children

    def assert_ended(self, children: list[int]) -> None:
        for child in children:
            self.assertTrue(select.select([child], [], [], 10)[0])

    def test_children_die_with_the_parent(self) -> None:
        parent, children = self.start_long_run()
        parent.kill()
        self.assert_ended(children)

    def test_a_dead_peer_ends_the_run(self) -> None:
        parent, children = self.start_long_run()
        signal.pidfd_send_signal(children[-1], signal.SIGKILL)
        _, errors = parent.communicate(timeout=TIMEOUT_S)
        self.assertEqual(parent.returncode, 1)
        self.assertIn("ferrule-bench: peer", errors)
        self.assert_ended(children)

    def test_peers_of_another_master(self) -> None:
        address = f"127.0.0.1:{free_port()}"
        self.start("ferrule", f"master --listen {address}")
        with ThreadPoolExecutor() as pool:
            peers = list(pool.map(run, [f"all_reduce -e 4K --master {address}"] * 2))
        self.assertEqual([(peer.returncode, peer.stderr) for peer in peers], [(0, "")] * 2)
        self.assertCountEqual(["0 OK" in peer.stdout for peer in peers], [True, False])


class Device(Test):
    ON_MOCK = f"env LD_LIBRARY_PATH={PROGRAMS.parent}/lib/mock"
    NCCL = f"{ON_MOCK} ferrule-bench-nccl --library {PROGRAMS.parent}/lib/nccl/libnccl.so.2"

    def test_every_collective_is_checked_beside_its_baselines(self) -> None:
        for name in SHAPES:
            arguments = f"{name} --peers 3 -b 1200K -e 1200K --device CUDA"
            (result,) = self.results(arguments, f"{self.ON_MOCK} ferrule-bench")
            self.assertEqual(list(result["baselines"]), ["ordered", "copy_all", "host"])
            for row in (result, *result["baselines"].values()):
                self.assertEqual(row["out_of_place"]["wrong"], 0)

    def test_every_collective_of_nccl_is_checked(self) -> None:
        for name in sorted(SHAPES.keys() - {"scan"}):
            (result,) = self.results(f"{name} --peers 3 -r 1 -b 12K -e 12K", self.NCCL)
            self.assertEqual(result["out_of_place"]["wrong"], 0)
        rows = self.results("all_reduce -d all -o all -b 4K -e 4K --in-place", self.NCCL)
        self.assertEqual([row["in_place"]["wrong"] for row in rows], [0] * 10 * 5)

    def test_what_is_missing_is_named(self) -> None:
        without_device = f"{self.ON_MOCK} CUDA_VISIBLE_DEVICES="
        self.assert_refused("all_reduce --device cuda", "no CUDA-capable device", without_device)
        self.assert_refused("all_reduce --device tpu", "tpu")
        for arguments, cause in {
            "all_reduce --library nowhere.so": "cannot load NCCL: nowhere.so",
            "all_reduce --library libm.so.6": "ncclGetVersion",
            "scan": "this library has no scan",
        }.items():
            done = run(arguments, self.NCCL)
            self.assertEqual(done.returncode, 1)
            self.assertIn(cause, done.stderr)


class Recovery(Test):
    def test_killed(self) -> None:
        (row,) = self.results("recovery --peers 3 -b 16M -o avg --trials 2")
        self.assertEqual((row["bytes"], row["wrong"]), (16 << 20, 0))
        self.assertEqual(len(row["recovery"]["trials_us"]), 2)
        self.assertGreater(row["recovery"]["min_us"], 0)
        self.assertGreater(row["ordinary"]["time_us"], 0)

    def test_resume(self) -> None:
        flags = "--resume --shared-buffers --moment 0.5 --trials 2"
        (row,) = self.results(f"recovery --peers 3 -b 64M -o avg {flags}")
        self.assertEqual((row["wrong"], len(row["recovery"]["trials_us"])), (0, 2))

    def test_frozen(self) -> None:
        flags = "--freeze --peer-timeout 1s --trials 1"
        (row,) = self.results(f"recovery --peers 3 -b 16M {flags}")
        self.assertEqual(row["wrong"], 0)
        self.assertGreater(row["recovery"]["time_us"], 0.4e6)


class BadInput(Test):
    def test_flags(self) -> None:
        for arguments, cause in {
            "": "COLLECTIVE is required",
            "all_deduce": "unknown collective 'all_deduce'",
            "all_reduce --frobnicate": "--frobnicate",
            "all_reduce -b 4Q": "'4Q' is not a size",
            "all_reduce -b -4": "'-4' is not a size",
            "all_reduce -e 1e30": "'1e30' is not a size",
            "all_reduce -b 2M -e 1M": "is above --maxbytes",
            "all_reduce -b 4 -i 0": "--stepbytes 0",
            "all_reduce -d float8": "unknown type 'float8'",
            "all_reduce -o mean": "unknown op 'mean'",
            "all_reduce -o bit_or": "bit_or is not defined on float32",
            "all_reduce -n 0": "--iters",
            "all_reduce --peers 0": "--peers",
            "all_reduce --zero-copy maybe": "unknown mode 'maybe'",
            "all_reduce --master ''": "--master",
            "all_reduce --freeze": "only to recovery",
            "all_reduce --quantize int3": "unknown codec 'int3'",
            "all_reduce --quantize int8 -d int32": "int32 cannot be quantised",
            f"all_reduce -J {PROGRAMS}/absent/out.json": "cannot write",
            "all_reduce --streams 129": "--streams",
            "all_reduce --rank-key 1": "requires --master",
            "sync --optimize-ring": "--optimize-ring does not apply",
            "broadcast -r 2": "--root 2 is not a rank among 2 peers",
            "sendrecv --in-place": "no in-place form",
            "broadcast --resume": "only to all_reduce",
            "recovery --moment 2": "--moment",
            "recovery --master localhost": "needs --moment",
            "recovery --peers 1": "--peers 2 or more",
            "recovery --no-restore": "--no-restore does not apply",
            "recovery --peer-timeout soon": "'soon' is not a time",
        }.items():
            with self.subTest(arguments):
                self.assert_refused(arguments, cause)

    def test_a_peers_error_is_shown(self) -> None:
        self.assert_refused("barrier", "FERRULE_ENGINE", "env FERRULE_ENGINE=steam")

    def test_absent_master(self) -> None:
        with socket.socket() as not_listening:
            not_listening.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{not_listening.getsockname()[1]}"
            self.assert_refused(f"barrier --master {address} -T 0.3", address)


class Comparison(Test):
    def test_gloo(self) -> None:
        for name in SHAPES.keys() - {"scan"}:
            with self.subTest(name):
                (row,) = self.results(f"{name} --peers 3 -e 1200", "ferrule-bench-gloo")
                self.assertEqual({row[key]["wrong"] for key in BOTH if key in row}, {0})

    def test_gloo_peers_started_apart(self) -> None:
        with tempfile.TemporaryDirectory() as store:
            flags = f"all_reduce -e 4K --store {store} --address 127.0.0.1"
            self.start("ferrule-bench-gloo", f"{flags} --rank 1 -n 2 -w 0")
            (row,) = self.results(f"{flags} --rank 0", "ferrule-bench-gloo")
        self.assertEqual(row["in_place"]["wrong"], 0)

    def test_mpi(self) -> None:
        mpirun = "mpirun --allow-run-as-root --oversubscribe -n 3 --mca pml ob1"
        mpirun += " --mca btl tcp,self --mca btl_tcp_if_include lo"
        mpirun += " --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1"
        for name in SHAPES:
            with self.subTest(name):
                (row,) = self.results(f"{name} -e 1200", f"{mpirun} ferrule-bench-mpi")
                self.assertEqual({row[key]["wrong"] for key in BOTH if key in row}, {0})

    def test_floor(self) -> None:
        for algorithm in ("send", "splice", "pull", "mapped"):
            arguments = f"all_reduce -b 12 -e 5M -f 600 --algorithm {algorithm}"
            rows = self.results(arguments, "ferrule-bench-floor")
            self.assertEqual([row["in_place"]["wrong"] for row in rows], [0, 0, 0])

    def test_raw(self) -> None:
        for algorithm in ("poll", "spin", "threads"):
            arguments = f"sendrecv -e 5M --algorithm {algorithm}"
            (row,) = self.results(arguments, "ferrule-bench-raw")
            self.assertEqual(row["out_of_place"]["wrong"], 0)


if __name__ == "__main__":
    unittest.main()
