"""The wheel's libnccl.so.2 under the installed PyTorch. tests/nccl has its calls."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import HAS_TORCH

import ferrule

ROOT = Path(__file__).resolve().parents[2]


def run(*command, **environment):
    # Whatever the shell has set, a master that these tests start listens on loopback alone.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("FERRULE_", "NCCL_"))}
    environment = inherited | {"NCCL_SOCKET_IFNAME": "=lo"} | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout


def nccl_symbols(which, *libraries):
    names = run("nm", "-Dj", which, *libraries).split()
    return {name.partition("@")[0] for name in names if re.match("p?nccl", name)}


@pytest.fixture(scope="module")
def library():
    return run(sys.executable, "-m", "ferrule", "nccl-path").strip()


@pytest.fixture(scope="module")
def torch_folder():
    if not HAS_TORCH:
        pytest.skip("needs PyTorch")
    folder = Path(importlib.util.find_spec("torch").origin).parent
    if not (folder / "lib/libtorch_cuda.so").exists():
        pytest.skip("needs a PyTorch that was built for CUDA")
    return folder


def test_the_wheel_has_it_under_nccls_name(library):
    assert Path(library) == Path(ferrule.__file__).resolve().parent / "lib/nccl/libnccl.so.2"
    assert "soname: [libnccl.so.2]" in run("readelf", "-d", library)


def test_it_runs_on_the_wheels_libraries_and_leaves_the_hosts_openssl_alone(library):
    version = "import ssl; ssl.create_default_context(); print(ssl.OPENSSL_VERSION)"
    program = f"""
import ctypes
assert ctypes.CDLL(None).ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0
{version}
print(open("/proc/self/maps").read())
"""
    openssl, *maps = run(sys.executable, "-c", program, LD_PRELOAD=library).splitlines()
    needed = {line.split()[-1] for line in maps if re.search("lib(fmt|hwy|uring|xxhash)", line)}
    site = Path(library).parents[3]
    assert needed and all(Path(path).parent == site / "ferrule.libs" for path in needed)
    assert "$ORIGIN/.." in re.findall(r"[^\[:\]]+", run("readelf", "-d", library)), "for mimalloc"
    # Without a static OpenSSL the wheel carries a copy of the system's, which has the same version.
    assert openssl == run(sys.executable, "-c", version).strip()


def test_torch_imports_no_symbol_that_it_lacks(library, torch_folder):
    imported = nccl_symbols("--undefined-only", *torch_folder.rglob("*.so"))
    assert {"ncclAllReduce", "ncclCommInitRankConfig"} <= imported
    assert imported - nccl_symbols("--defined-only", library) == set()


def test_torch_binds_to_it(library, torch_folder):
    program = """
import torch
assert torch.distributed.is_nccl_available()
print(torch.cuda.nccl.unique_id())
"""
    # A missing symbol would otherwise show only when it is called.
    printed = run(sys.executable, "-c", program, LD_PRELOAD=library, LD_BIND_NOW="1")
    assert printed.startswith("b'Ferru") and "127.0.0.1:" in printed


def test_it_agrees_with_the_header_of_torchs_nccl(library, torch_folder):
    """That one may be newer than the header of the native tests."""
    header = torch_folder.parent / "nvidia/nccl/include/nccl.h"
    folders = [ROOT / "build-nvidia/nvidia/cu13/include", Path("/usr/local/cuda/include")]
    cuda = [folder for folder in folders if (folder / "cuda_runtime.h").exists()]
    if not header.exists() or not cuda:
        pytest.skip("needs NVIDIA's headers")
    run(sys.executable, ROOT / "tests/nccl/abi_test.py", "c++", library, header.parent, cuda[0])
