"""Runs diloco_gpt2.py on this host: a and b begin, b is killed, and c joins. It takes 6 GB.

python examples/diloco_gpt2_churn.py
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import ferrule

PEER = [sys.executable, str(Path(__file__).with_name("diloco_gpt2.py"))]
SHORT_RUN = ["--rounds=4", "--inner-steps=5", "--length=64", "--min-peers=2"]

with ferrule.Master("127.0.0.1:0") as master, contextlib.ExitStack() as cleanup:
    threads = str(max(len(os.sched_getaffinity(0)) // 2, 1))
    environment = {"OMP_NUM_THREADS": threads, **os.environ, "FERRULE_MASTER": master.address}

    def start(name: str, *flags: str) -> subprocess.Popen[str]:
        command = [*PEER, *SHORT_RUN, "--name", name, *flags]
        peer = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        cleanup.callback(peer.kill)
        return peer

    def show(peer: subprocess.Popen[str], until: str) -> None:
        for line in peer.stdout or ():
            print(line, end="", flush=True)
            if until in line:
                return
        sys.exit("a peer ended early")

    # The peers pause, so that b dies and c comes at the same steps in every run.
    a, b = start("a", "--pause-at=10"), start("b", "--pause-at=6")
    show(a, until="mean of a b,")
    print("Killing b")
    b.kill()
    show(a, until="mean of a,")
    print("Starting c")
    c = start("c")
    while master.peers < 2 and c.poll() is None:
        time.sleep(0.1)
    print(file=a.stdin, flush=True)
    for peer in (a, c):
        show(peer, until="weights")
    sys.exit(a.wait() or c.wait())
