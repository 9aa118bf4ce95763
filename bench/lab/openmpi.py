"""Starts an OpenMPI job in a lab, with one rank on each host."""

import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lab import SUBNETS, Lab

# It stands in for ssh. OpenMPI tells nodes apart by name, and keeps their files by that name too.
AGENT = """\
#!/bin/sh
case $1 in
{cases}
esac
shift
exec nsenter --net="$namespace" unshare --uts sh -c "hostname $name; $*"
"""


def start_mpirun(
    lab: Lab,
    launcher: str,
    hosts: Sequence[str],
    command: Sequence[object],
    folder: Path,
    parameters: Mapping[str, object],
    **options: Any,
) -> subprocess.Popen[str]:
    """Runs mpirun on the host `launcher`. The ranks are in the order of `hosts`, and talk over TCP
    on the primary network. `folder` must outlast the job. Takes the options of Popen."""
    cases = (
        f"  {lab.address(host)}) name=rank{rank} namespace={shlex.quote(lab.namespace(host))} ;;"
        for rank, host in enumerate(hosts)
    )
    agent = folder / "agent"
    agent.write_text(AGENT.format(cases="\n".join(cases)))
    subnet = f"{SUBNETS['primary']}.0/24"
    common = {
        "plm_rsh_agent": f"sh {agent}",
        "plm_rsh_no_tree_spawn": 1,
        "orte_tmpdir_base": folder,
        "oob_tcp_if_include": subnet,
        "btl_tcp_if_include": subnet,
        "pml": "ob1",
        "btl": "tcp,self",
        # Each rank takes itself to be alone on the machine. All would spin on its first core.
        "hwloc_base_binding_policy": "none",
        "mpi_yield_when_idle": 1,
    }
    mpirun: list[object] = ["mpirun", "--allow-run-as-root", "-n", len(hosts)]
    mpirun += ["--host", ",".join(map(lab.address, hosts))]
    for name, value in {**common, **parameters}.items():
        mpirun += ["--mca", name, value]
    return lab.start(launcher, [*mpirun, *command], **options)
