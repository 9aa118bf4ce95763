"""`ferrule run` as a user types it. tests/python/run_command_test.py has the peers in Python."""

import contextlib
import fcntl
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import termios
import textwrap
import time
import tty
import unittest
from pathlib import Path

PROGRAMS = Path(os.environ["PROGRAMS"]).resolve()
FERRULE, AVERAGE, TRAIN = (
    PROGRAMS / name for name in ("ferrule", "example-average", "example-train")
)
PATIENCE_S = 60
SECRET = "a secret that is long enough for any run"
UNSET = ("FERRULE_MASTER", "FERRULE_SECRET", "OMP_NUM_THREADS", "PYTHONUNBUFFERED", "RANK")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in UNSET}

# Peers and tests tell each other how far they are through files in their working folder.
PRELUDE = """
import os, signal, sys, time
index, restarts = int(os.environ["FERRULE_LOCAL_INDEX"]), int(os.environ["FERRULE_RESTARTS"])
def mark(name):
    open(name, "w").close()
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""

# A peer with a worker that ignores SIGTERM, one that is stopped, and a daemon with a child.
FAMILY = """
def spawn(body):
    if (child := os.fork()) == 0:
        body()
        time.sleep(600)
    return child
signal.signal(signal.SIGTERM, signal.SIG_IGN)
spawn(lambda: None)
os.kill(spawn(lambda: None), signal.SIGSTOP)
spawn(lambda: (os.setsid(), spawn(lambda: (spawn(lambda: mark(f"daemon{index}")))), os._exit(0)))
wait_for(f"daemon{index}")
"""


def python(*parts):
    return ["--", sys.executable, "-S", "-c", PRELUDE + "".join(map(textwrap.dedent, parts))]


def shell(line, *arguments):
    return ["--", "sh", "-c", line, *arguments]


def state_of(process):
    return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0]


def screen(data):
    """The rows that a terminal shows after these bytes."""
    rows, column = [""], 0
    for token in re.findall(r"\x1b\[K|[^\x1b]", data.decode()):
        if token == "\n":
            rows.append("")
        elif token == "\r":
            column = 0
        elif token == "\x1b[K":
            rows[-1] = rows[-1][:column]
        else:
            rows[-1] = rows[-1][:column] + token + rows[-1][column + 1 :]
            column += 1
    return rows


class Case(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory())).resolve()
        # The last cleanup of all, after `ferrule run` has exited or has been killed.
        self.addCleanup(self.eventually, lambda: not self.processes())

    def processes(self):
        """All that work in this test's folder."""
        found = []
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (entry / "cwd").readlink() == self.folder:
                    found.append(int(entry.name))
        return found

    def eventually(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not (value := condition()):
            self.assertLess(time.monotonic(), deadline, "a condition did not come true")
            time.sleep(0.01)
        return value

    def wait_for(self, *names):
        self.eventually(lambda: all((self.folder / name).exists() for name in names))

    def start(self, *arguments, environment=None, before=(), **options):
        """Its output goes to the files `out` and `err`, unless the options say otherwise."""
        with open(self.folder / "out", "w") as out, open(self.folder / "err", "w") as err:
            # Whoever has started this test in the background has made it ignore SIGINT.
            command = ["env", "--default-signal", *before, FERRULE, "run", *arguments]
            run = subprocess.Popen(
                command,
                env=ENVIRONMENT | (environment or {}),
                cwd=self.folder,
                **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err} | options,
            )
        self.enterContext(run)
        self.addCleanup(run.kill)
        return run

    def finish(self, run, status):
        self.assertEqual(run.wait(PATIENCE_S), status, self.text("err")[-2000:])
        self.assertEqual(self.processes(), [])

    def complete(self, *arguments, status=0, **options):
        self.finish(self.start(*arguments, **options), status)
        return self.text("out"), self.text("err")

    def text(self, name):
        return (self.folder / name).read_bytes().decode("latin-1")

    def said(self, pattern, name="err"):
        return self.eventually(lambda: re.search(pattern, self.text(name)))

    def start_on_terminal(self, *arguments, before=()):
        terminal, device = os.openpty()
        self.addCleanup(os.close, terminal)
        # Ctrl-C would otherwise put "^C" before whichever row comes next, and discard output.
        modes = termios.tcgetattr(device)
        modes[tty.LFLAG] = modes[tty.LFLAG] & ~termios.ECHO | termios.NOFLSH
        termios.tcsetattr(device, termios.TCSANOW, modes)
        run = self.start(
            *arguments,
            before=before,
            stdin=device,
            stdout=device,
            stderr=device,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
        )
        os.close(device)
        os.set_blocking(terminal, False)
        self.shown = b""
        return run, terminal

    def shows(self, terminal, row):
        def look():
            with contextlib.suppress(OSError):
                self.shown += os.read(terminal, 65536)
            return row in screen(self.shown)

        self.eventually(look)

    def master(self, **environment):
        command = [FERRULE, "master", "--listen", "127.0.0.1:0", "--founding-delay", "0", "--quiet"]
        master = subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT | environment
        )
        self.enterContext(master)
        self.addCleanup(master.terminate)
        return master.stdout.readline().removeprefix("listening on ").strip()

    def peers_at(self, address):
        command = [FERRULE, "status", "--json", "--master", address]
        return json.loads(subprocess.check_output(command, env=ENVIRONMENT))["peers"]


class Flags(Case):
    def test_refuses_bad_input_and_starts_nothing(self):
        for flags, words in [
            ("-n 0", '-n: "0" is not a whole number from 1 to 1024'),
            ("-n -1", '"-1" is not'),
            ("-n 1.5", '"1.5" is not'),
            ("-n three", '"three" is not'),
            ("-n 2 --kill-every nan", '--kill-every: "nan" is not a number'),
            ("--grace -1", '--grace: "-1" is not'),
            ("--kill-every 5", "needs -n 2 or more"),
            ("--seed 1", "--seed requires --kill-every"),
            ("--torchrun --restarts 1", "excludes"),
            ("--restart 1", "--restart"),
            ("--http nowhere", "--http"),
            ("--master 127.0.0.1:99999", "bad address"),
            ("--secret-file missing", 'cannot read the secret\'s file "missing"'),
        ]:
            with self.subTest(flags):
                self.assertNotEqual(self.start(*flags.split(), "--", "touch", "ran").wait(60), 0)
                self.assertIn(words, self.text("err"))
                self.assertFalse((self.folder / "ran").exists())
        for arguments in (["-n", "3"], ["-n", "3", "--"]):
            self.assertIn("needs a command", self.complete(*arguments, status=1)[1])

    def test_says_once_why_the_command_cannot_run(self):
        _, errors = self.complete("-n", "3", "--", "no-such-program", status=127)
        self.assertEqual(errors.count('cannot run "no-such-program": No such file'), 1)
        (self.folder / "train.py").touch()
        _, errors = self.complete("-n", "3", "--restarts", "9", "--", "./train.py", status=126)
        self.assertEqual(errors.count("Permission denied"), 1)

    def test_passes_every_word_of_the_command_on(self):
        words = ["-n", "5", "--seed=3", "[1,2]", "", "{}", "a b", "--", "++", "status", "--help"]
        for mark in (["--"], []):
            output, _ = self.complete("-n", " 01\n", *mark, "printf", "<%s>", *words)
            self.assertEqual(output, "[0] " + "".join(f"<{word}>" for word in words) + "\n")

    def test_tells_each_peer_its_place(self):
        report = shell(
            "echo $FERRULE_LOCAL_INDEX/$FERRULE_LOCAL_PEERS $OMP_NUM_THREADS"
            " $RANK,$LOCAL_RANK,$WORLD_SIZE,$MASTER_ADDR; cat"
        )
        share = max(len(os.sched_getaffinity(0)) // 2, 1)
        output, _ = self.complete("-n", "2", *report, stdin=subprocess.PIPE)
        self.assertCountEqual(output.splitlines(), [f"[{i}] {i}/2 {share} ,,," for i in (0, 1)])
        output, _ = self.complete(
            "-n", "2", "--torchrun", *report, environment={"OMP_NUM_THREADS": "77"}
        )
        self.assertIn("[1] 1/2 77 1,1,2,127.0.0.1\n", output)

    def test_a_peer_inherits_no_descriptor_and_no_signal_setting(self):
        # The shell ignores SIGPIPE as the Python does that starts the wheel's command.
        before = ["sh", "-c", 'trap "" PIPE; exec "$@" 7</dev/null', "sh"]
        output, _ = self.complete("--http", "0", "--", "ls", "/proc/self/fd", before=before)
        self.assertEqual(output, "[0] 0\n[0] 1\n[0] 2\n[0] 3\n")  # The last is the folder.
        output, _ = self.complete("--", "cat", "/proc/self/status", before=before)
        self.assertRegex(output, r"SigBlk:\s+0+\n\[0\] SigIgn:\s+0+\n")

    def test_starts_more_peers_than_the_soft_limit_on_descriptors_allows(self):
        before = ["sh", "-c", 'ulimit -Sn 32; exec "$@"', "sh"]
        run = self.start("-n", "16", *shell("echo; exec sleep 600"), before=before)
        self.eventually(lambda: self.text("out").count("\n") == 16 or run.poll())
        run.terminate()
        self.finish(run, -signal.SIGTERM)


class Output(Case):
    def test_keeps_streams_apart_and_lines_whole(self):
        output, errors = self.complete(
            "-n",
            "3",
            *python("""
                for number in range(2000):
                    print("line", number)
                os.write(1, bytes(range(14, 256)) + b"\\0\\n\\ndos\\r\\n")
                print(str(index) * 1000000)
                print("to stderr", file=sys.stderr)
                print("no newline", end="")
            """),
        )
        for index in range(3):
            binary = bytes(range(14, 256)).decode("latin-1") + "\0"
            lines = [f"line {number}" for number in range(2000)]
            lines += [binary, "", "dos\r", str(index) * 1000000, "no newline"]
            own = [line[4:] for line in output.split("\n") if line.startswith(f"[{index}] ")]
            self.assertTrue(own == lines, f"peer {index}")
            self.assertIn(f"[{index}] to stderr\n", errors)
        self.assertEqual(output.count("\n"), 3 * 2005)

    def test_passes_on_a_line_of_any_length(self):
        output, _ = self.complete("--", "head", "-c", "20000000", "/dev/zero")
        self.assertTrue(output == "[0] " + "\0" * 20000000 + "\n")

    def test_keeps_the_order_of_streams_that_share_a_file(self):
        body = "for n in range(200): print(n, file=[sys.stdout, sys.stderr][n % 2])\nsys.exit(3)"
        output, _ = self.complete(*python(body), stderr=subprocess.STDOUT, status=3)
        expected = [f"[0] {n}" for n in range(200)] + ["ferrule: peer 0 exited with status 3"]
        self.assertEqual(output.splitlines()[1:], expected)

    def test_shows_a_line_that_is_not_finished(self):
        body = """
            if index == 0:
                print("loading", end="")
                wait_for("second")
                print(" done")
            else:
                wait_for("first")
                print("between")
        """
        run = self.start("-n", "2", *python(body))
        self.said("loading", "out")
        (self.folder / "first").touch()
        self.said("between", "out")
        (self.folder / "second").touch()
        self.finish(run, 0)
        self.assertEqual(self.text("out"), "[0] loading\n[1] between\n[0]  done\n")

    def test_draws_progress_bars_in_place_on_a_terminal(self):
        body = """
            if index == 0:
                print("\\rprogress 10%\\rprogress 99%", end="")
                wait_for("second")
                print()
            else:
                wait_for("first")
                print("log")
        """
        run, terminal = self.start_on_terminal("-n", "2", *python(body))
        self.shows(terminal, "[0] progress 99%")
        (self.folder / "first").touch()
        self.shows(terminal, "[1] log")
        (self.folder / "second").touch()
        self.finish(run, 0)
        self.shows(terminal, "")
        self.shows(terminal, "[0] progress 99%")
        self.assertEqual(screen(self.shown)[1:], ["[1] log", "[0] progress 99%", ""])

    def test_stops_when_the_reader_has_gone(self):
        run = self.start("-n", "2", "--", "yes", stdout=subprocess.PIPE)
        self.assertRegex(run.stdout.readline(), rb"\[\d\] y\n")
        run.stdout.close()
        self.finish(run, 128 + signal.SIGPIPE)
        self.assertEqual(self.text("err").count("\n"), 1)

    def test_goes_on_when_the_disk_is_full(self):
        with open("/dev/full", "w") as full:
            body = "print('x' * 1000000); mark('done')"
            _, errors = self.complete(*python(body), stdout=full, status=1)
        self.assertEqual(errors.count("output is lost: No space left"), 1)
        self.wait_for("done")

    def test_waits_for_a_slow_reader(self):
        reader, writer = os.pipe()
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
        os.set_blocking(writer, False)
        run = self.start(*shell("seq 9000; touch done"), stdout=writer)
        os.close(writer)
        self.wait_for("done")
        self.eventually(lambda: self.processes() == [run.pid])
        with open(reader) as output:
            self.assertTrue(output.read() == "".join(f"[0] {n}\n" for n in range(1, 9001)))
        self.finish(run, 0)

    def test_a_stalled_reader_holds_up_neither_the_master_nor_a_signal(self):
        run = self.start(
            "--grace",
            "0",
            *shell('echo "$FERRULE_MASTER" >master; exec yes'),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        waiting = bytearray(4)
        self.eventually(
            lambda: (
                fcntl.ioctl(run.stdout, termios.FIONREAD, waiting) == 0
                and int.from_bytes(waiting, sys.byteorder) > 30000
            )
        )
        self.assertEqual(self.peers_at(self.text("master")), [])
        run.terminate()
        self.finish(run, -signal.SIGTERM)


class Signals(Case):
    COUNTING = """
        numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        mark(f"ready{index}")
        while (number := signal.sigwait(numbers)) != signal.SIGUSR2:
            print("got", number.name)
    """

    def test_ctrl_c_arrives_once(self):
        run, terminal = self.start_on_terminal("-n", "2", *python(self.COUNTING))
        self.wait_for("ready0", "ready1")
        os.write(terminal, b"\x03")
        self.shows(terminal, "[0] got SIGINT")
        self.shows(terminal, "[1] got SIGINT")
        run.send_signal(signal.SIGUSR2)
        self.finish(run, -signal.SIGINT)
        self.shows(terminal, "")
        self.assertEqual(self.shown.count(b"got"), 2)

    def test_ctrl_z_suspends_the_peers_too(self):
        run = self.start("-n", "2", *python(self.COUNTING), process_group=0)
        self.wait_for("ready0", "ready1")
        os.killpg(run.pid, signal.SIGTSTP)
        self.eventually(lambda: list(map(state_of, self.processes())).count("T") == 3)
        os.killpg(run.pid, signal.SIGCONT)
        run.send_signal(signal.SIGUSR2)
        self.finish(run, 0)

    def test_passes_signals_on_but_for_those_that_it_was_made_to_ignore(self):
        run = self.start(*python(self.COUNTING), before=["nohup"])
        self.wait_for("ready0")
        run.send_signal(signal.SIGHUP)
        run.send_signal(signal.SIGUSR1)
        self.said("got SIGUSR1", "out")
        run.send_signal(signal.SIGUSR2)
        self.finish(run, 0)
        self.assertEqual(self.text("out"), "[0] got SIGUSR1\n")

    def test_a_stopped_script_behind_a_shell_gets_time_to_save(self):
        body = """
            def save(*_):
                time.sleep(1.2)  # Longer than a helper may outlive its peer outside a stop.
                sys.exit(print("saved"))
            signal.signal(signal.SIGTERM, save)
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600)
        """
        run = self.start("--restarts", "3", *shell('"$@"; true', "sh", *python(body)[1:]))
        self.eventually(lambda: "T" in map(state_of, self.processes()))
        run.terminate()
        self.finish(run, -signal.SIGTERM)
        self.assertEqual(self.text("out"), "[0] saved\n")

    def test_kills_after_the_grace_period(self):
        run = self.start("-n", "2", "--grace", "0.1", *python(FAMILY, "time.sleep(600)"))
        self.wait_for("daemon0", "daemon1")
        run.terminate()
        self.finish(run, -signal.SIGTERM)
        self.assertIn("killing peer 1, which has not stopped", self.text("err"))

    def test_kills_at_a_second_signal(self):
        run = self.start("--grace", "600", *python(FAMILY, "time.sleep(600)"))
        self.wait_for("daemon0")
        self.eventually(lambda: run.terminate() or run.poll() is not None)
        self.finish(run, -signal.SIGTERM)

    def test_leaves_nothing_behind_a_peer_that_exits(self):
        self.complete("-n", "2", *python(FAMILY))

    def test_leaves_nothing_behind_if_it_is_killed_itself(self):
        run = self.start("-n", "2", *python(FAMILY, "time.sleep(600)"), process_group=0)
        self.wait_for("daemon0", "daemon1")
        self.assertGreaterEqual(len(self.processes()), 1 + 2 * 6)
        os.killpg(run.pid, signal.SIGKILL)
        self.eventually(lambda: not self.processes())

    def test_a_peer_does_not_outlive_its_keeper(self):
        run = self.start(*shell("echo keeper $PPID; sleep 600 & wait"))
        keeper = int(self.said(r"keeper (\d+)\n", "out")[1])
        # The keeper closes its standard output once the peer has started, and then reports that.
        self.eventually(lambda: not Path(f"/proc/{keeper}/fd/1").exists())
        self.eventually(lambda: state_of(keeper) == "S")
        os.kill(keeper, signal.SIGKILL)
        self.assertEqual(run.wait(PATIENCE_S), 137)
        self.assertIn("peer 0 died of signal 9", self.text("err"))
        self.eventually(lambda: not self.processes())


class Failures(Case):
    def test_the_others_go_on_and_the_first_failure_is_the_status(self):
        body = "sys.exit(7) if index == 1 else (wait_for('go'), print('done'), sys.exit(index))"
        run = self.start("-n", "3", *python(body))
        self.said("peer 1 exited with status 7")
        (self.folder / "go").touch()
        self.finish(run, 7)
        self.assertEqual(self.text("out").count("done"), 2)

    def test_with_torchrun_a_failure_stops_all(self):
        body = "os.kill(os.getpid(), signal.SIGKILL) if index == 1 else time.sleep(600)"
        _, errors = self.complete("-n", "2", "--torchrun", *python(body), status=137)
        self.assertIn("peer 1 died of signal 9 (Killed), so the others are stopped", errors)

    def test_restarts_are_bounded_and_back_off(self):
        body = "print(restarts); sys.exit(0 if (index, restarts) == (0, 1) else 5)"
        output, errors = self.complete("-n", "2", "--restarts", "2", *python(body), status=5)
        self.assertCountEqual(output.splitlines(), ["[0] 0", "[0] 1", "[1] 0", "[1] 1", "[1] 2"])
        self.assertEqual(
            re.findall("peer 1 exited with status 5(.*)", errors),
            ["; restart 1 of 2 in 0.5 s", "; restart 2 of 2 in 1 s", ", and has no restart left"],
        )

    def test_a_restart_that_succeeds_makes_up_for_the_failure(self):
        self.complete("--restarts", "1", *python("sys.exit(restarts == 0)"))


class Runs(Case):
    # Peer 2 starts only when the test says so.
    LATE = """
        while [ $FERRULE_LOCAL_INDEX = 2 -a ! -e go ]; do sleep 0.02; done
        "$0" && echo over
    """

    def test_runs_the_example_of_the_readme(self):
        output, _ = self.complete("-n", "2", "--", AVERAGE)
        lines = [f"[{index}] 0.5, the average of 2 peers" for index in (0, 1)]
        self.assertCountEqual(output.splitlines(), 3 * lines)

    def test_ends_a_peer_that_comes_after_the_run(self):
        for flags in ([], ["--master", self.master()]):
            with self.subTest(flags):
                run = self.start("-n", "3", *flags, *shell(self.LATE, AVERAGE))
                self.eventually(lambda: self.text("out").count("over") == 2)
                (self.folder / "go").touch()
                self.finish(run, 0)
                self.assertIn("ending peer 2, since the run has finished", self.text("err"))
                (self.folder / "go").unlink()

    def test_stops_peers_that_are_too_few_to_begin(self):
        line = '[ $FERRULE_LOCAL_INDEX = 0 ] && exec "$0"; exit 4'
        _, errors = self.complete("-n", "2", *shell(line, AVERAGE), status=4)
        self.assertIn("fewer than their `min_peers`", errors)

    def test_its_master_can_be_watched_and_joined(self):
        run = self.start("--http", "0", "--", AVERAGE)
        address = self.said("`ferrule status --master (.*)`")[1]
        [peer] = self.eventually(lambda: self.peers_at(address))
        page = http.client.HTTPConnection(self.said("serving http://(.*)/")[1], timeout=PATIENCE_S)
        with contextlib.closing(page):
            page.request("GET", "/")
            self.assertIn(peer["name"], page.getresponse().read().decode())
        environment = ENVIRONMENT | {"FERRULE_MASTER": address}
        subprocess.check_output(AVERAGE, env=environment, timeout=PATIENCE_S)
        self.finish(run, 0)

    def test_passes_the_secret_on(self):
        address = self.master(FERRULE_SECRET=SECRET)
        peer = shell('cd /; echo "<$FERRULE_SECRET>"; exec "$0"', AVERAGE)
        (self.folder / "secret").write_text(SECRET + "\n")
        environment = {"FERRULE_MASTER": f" {address}\n", "FERRULE_SECRET": "another " + SECRET}
        output, _ = self.complete(
            "-n", "2", "--secret-file", "secret", *peer, environment=environment
        )
        self.assertEqual((output.count("<>"), output.count("of 2 peers")), (2, 6))

        run = self.start("-n", "2", "--secret-file", "/dev/stdin", *peer, stdin=subprocess.PIPE)
        run.communicate(SECRET.encode(), PATIENCE_S)
        self.finish(run, 0)
        self.assertEqual(self.text("out").count(f"<{SECRET}>"), 2)

        output, errors = self.complete(*peer, environment=environment, status=1)
        self.assertEqual(output, "")
        self.assertIn("secret", errors)

    def test_starts_nothing_without_the_named_master(self):
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{closed.getsockname()[1]}"
            output, errors = self.complete("--master", address, "--", "echo", status=1)
        self.assertEqual(output, "")
        self.assertRegex(errors, f"{address}.*Connection refused")

    def test_kills_peers_on_trial_and_the_state_survives(self):
        flags = ["-n", "2", "--kill-every", "0.1", "--seed", "1"]
        run = self.start(*flags, "--", TRAIN, "--steps", "1000000000", "--min-peers", "2")
        self.eventually(lambda: self.text("out").count("caught up to step") >= 4)
        run.terminate()
        self.finish(run, -signal.SIGTERM)
        self.assertRegex(self.text("err"), r"killing peer \d \(.+:\d+\) for --kill-every")
        self.assertNotIn("restart 1", self.text("err"))
        self.assertEqual(self.text("out").count("step 0,"), 2)


if __name__ == "__main__":
    unittest.main()
