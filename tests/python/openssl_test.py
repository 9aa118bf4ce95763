"""The OpenSSL of the wheel and of the image: its version, its isolation, and whom it talks to."""

import contextlib
import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from user_programs import ROOT

import ferrule

SECRET = "the secret of a test's run"
# ./dev makes its virtual environments in the build folder.
BUILD = Path(sys.prefix).resolve().parent
NATIVE_COMMAND = BUILD / "bin/ferrule"
WHEEL_COMMAND = Path(ferrule.__file__).with_name("bin") / "ferrule"

needs_3_5 = pytest.mark.skipif(not (BUILD / "openssl").exists(), reason="./dev fetched no OpenSSL")
needs_native = pytest.mark.skipif(not NATIVE_COMMAND.exists(), reason="needs ./dev build")


@contextlib.contextmanager
def master(command, **environment):
    """Yields its address, and the files that it has mapped."""
    with subprocess.Popen(
        [command, "master", "--listen", "127.0.0.1:0", "--founding-delay", "0", "--quiet"],
        env=os.environ | environment | {"FERRULE_SECRET": SECRET},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            address = process.stdout.readline().split()[-1]
            yield address, Path(f"/proc/{process.pid}/maps").read_text()
        finally:
            process.terminate()


def add_ones(address):
    options = {"min_peers": 2, "port": 0, "transport": "tcp", "secret": SECRET}
    with ferrule.Communicator.join(address, **options) as comm:
        values = np.ones(1 << 18, np.float32)
        comm.all_reduce(values)
        return set(values.tolist())


def check_peers(cluster, address):
    peers = [cluster.spawn(add_ones, address) for _ in range(2)]
    assert [peer.result() for peer in peers] == [{2}, {2}]
    with pytest.raises(ferrule.Error, match="refused our secret"):
        ferrule.Communicator.join(address, port=0, secret=SECRET.upper())


@needs_3_5
@pytest.mark.parametrize(
    "file", [ferrule._native.__file__, WHEEL_COMMAND], ids=["module", "command"]
)
def test_the_wheel_has_3_5_to_itself(file):
    content = Path(file).read_bytes()
    assert set(re.findall(rb"OpenSSL (\d+\.\d+)\.\d+ ", content)) == {b"3.5"}
    assert re.findall(rb'OPENSSLDIR: "(.*?)"', content) == [b"/usr/lib/ssl"]
    assert bytes(BUILD / "openssl") not in content
    # With none of its symbols imported or exported, no other OpenSSL can mix with it.
    symbols = subprocess.check_output(["nm", "-Dj", file], text=True)
    assert re.findall(r"^(?:SSL|OPENSSL|EVP|BIO|ERR)_.*", symbols, re.MULTILINE) == []


def test_the_wheel_has_the_licence():
    licence = importlib.metadata.distribution("ferrule").read_text("licenses/licenses/OpenSSL.txt")
    assert "Apache License" in licence


@pytest.mark.parametrize(
    "command",
    [WHEEL_COMMAND, pytest.param(NATIVE_COMMAND, marks=needs_native)],
    ids=["wheel", "native"],
)
def test_peers_of_the_wheel_meet_at_a_master(cluster, command):
    with master(command) as (address, _):
        check_peers(cluster, address)


def test_the_systems_openssl_may_be_loaded_first():
    """A shared libssl 3.5 crashes on the libcrypto 3.0 that it then binds to."""
    script = f"""
import ctypes, os
ctypes.CDLL("libcrypto.so.3", os.RTLD_GLOBAL)
import ssl, ferrule
with ferrule.Master("127.0.0.1:0", secret={SECRET!r}, founding_delay=0) as master:
    ferrule.Communicator.join(master.address, port=0, secret={SECRET!r}).close()
ssl.create_default_context()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@needs_3_5
@needs_native
def test_the_master_of_the_image_has_3_5(cluster):
    """The folder that the Dockerfile copies stands in for the image."""
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    [(source, _)] = re.findall(r"^COPY (\S+) (\S+)\nENV LD_LIBRARY_PATH=\2$", dockerfile, re.M)
    folder = BUILD / "packages" / source
    assert b"OpenSSL 3.5." in (folder / "libcrypto.so.3").read_bytes()
    assert (folder / "OpenSSL.txt").exists()
    with master(NATIVE_COMMAND, LD_LIBRARY_PATH=str(folder)) as (address, mapped):
        assert f"{folder}/libssl.so.3" in mapped and f"{folder}/libcrypto.so.3" in mapped
        check_peers(cluster, address)
        subprocess.run(
            [NATIVE_COMMAND, "status", "--master", address],
            env=os.environ | {"FERRULE_SECRET": SECRET},
            check=True,
        )
