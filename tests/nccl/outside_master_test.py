"""Runs cases of ferrule_nccl_tests with a `ferrule master` in place of the embedded ones.

usage: outside_master_test.py FERRULE FERRULE_NCCL_TESTS
"""

import subprocess
import sys

ferrule, tests = sys.argv[1:]
command = [ferrule, "master", "--listen", "127.0.0.1:0", "--founding-delay", "0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as master:
    try:
        address = master.stdout.readline().split()[-1]
        subprocess.run([tests, "--master", address, "split", "shrink"], check=True, timeout=250)
    finally:
        master.terminate()
    log = master.stderr.read()
assert "NCCL rank 3" in log, f"the ranks did not use this master:\n{log}"
