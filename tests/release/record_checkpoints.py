"""Records the checkpoints that a release saves, and where it gets to from them.

    python tests/release/record_checkpoints.py COMMIT

Run it with that commit's wheel and the oldest PyTorch, whose files every later one reads.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import releases
import torch
from checkpoints import PEERS, WRAPPERS, train

import ferrule


def check_installed(release):
    with tempfile.TemporaryDirectory() as folder:
        package = release.unpack(Path(folder)) / "python/ferrule"
        for file in package.rglob("*.py"):
            installed = Path(ferrule.__file__).parent / file.relative_to(package)
            if installed.read_bytes() != file.read_bytes():
                sys.exit(f"{installed} is not that of {release.commit}")


def run(kind, saved):
    """Returns the peers' checkpoints at the saved step, and those at the end."""
    with ferrule.Master("127.0.0.1:0") as master, ThreadPoolExecutor(PEERS) as pool:
        results = pool.map(
            lambda rank: train(kind, master.address, rank, saved[rank]), range(PEERS)
        )
        return map(list, zip(*results, strict=True))


def record(kind):
    saved, uninterrupted = run(kind, [None] * PEERS)
    _, resumed = run(kind, saved)
    # With overlap, a checkpoint leaves out the changes that are crossing the network.
    if "overlap" not in kind:
        torch.testing.assert_close(resumed[0]["model"], uninterrupted[0]["model"], rtol=0, atol=0)
    end = {part: resumed[0][part] for part in ("model", "wrapper")}
    return {"torch": str(torch.__version__), "saved": saved, "end": end}


if __name__ == "__main__":
    release = releases.find(sys.argv[1])
    check_installed(release)
    release.fixtures.mkdir(parents=True, exist_ok=True)
    for kind in WRAPPERS:
        torch.save(record(kind), release.fixtures / f"{kind}.pt")
