"""How the ranks of the `torch.distributed` backend find each other."""

import ctypes
import itertools
import json
import os
import socket
import subprocess
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ferrule
from ferrule.torch._backend import CAN_DERIVE_BACKEND, Backend, ProcessGroup
from ferrule.torch._rendezvous import Founding

CLONE_NEWNET = 0x40000000


def through_the_environment(rank, port):
    os.environ |= {
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": str(port),
        "RANK": str(rank),
        "WORLD_SIZE": "2",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "FERRULE_MASTER": "127.0.0.1:1",
    }
    for _ in range(2):
        dist.init_process_group("FERRULE")
        dist.all_gather_object(ranks := [None, None], rank)
        assert ranks == [0, 1]
        dist.destroy_process_group()


def test_env_works_twice_on_a_store_that_an_earlier_launch_left_behind(cluster):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with ferrule.Master("127.0.0.1:0") as dead:
        key = "default_pg/0//cpu//ferrule/master"
        store.set(key, json.dumps([socket.gethostname(), dead.address, {"secret": "a" * 32}]))
    ranks = [cluster.spawn(through_the_environment, rank, store.port) for rank in (1, 0)]
    assert [rank.result() for rank in ranks] == [None, None]
    assert not store.check([key])


def told_of_a_master_on_the_loopback_of_another_host():
    store = dist.HashStore()
    with ferrule.Master("127.0.0.1:0") as dead:
        store.set("0//cpu//ferrule/master", json.dumps(["elsewhere", dead.address, {}]))
    with pytest.raises(ferrule.Unreachable) as caught:
        dist.init_process_group(
            "ferrule", store=store, rank=1, world_size=2, pg_options={"connect_timeout": 0.1}
        )
    return str(caught.value)


def test_a_master_that_another_host_put_on_loopback_gets_a_hint(cluster):
    error = cluster.spawn(told_of_a_master_on_the_loopback_of_another_host).result()
    assert "of elsewhere; set FERRULE_SOCKET_IFNAME" in error


class NeverDeleting(dist.Store):
    """A quick rank finds the last announcement in it, or nothing, as if it were being deleted."""

    def __init__(self, port):
        super().__init__()
        self._inner = dist.TCPStore("127.0.0.1", port)
        self._finds_nothing = itertools.cycle([True, False, False])

    def set(self, key, value):
        self._inner.set(key, value)

    def get(self, key):
        return b"" if key.endswith("master") and next(self._finds_nothing) else self._inner.get(key)


def again_and_again(rank, port):
    store, totals = NeverDeleting(port), []
    for cycle in range(6):
        dist.init_process_group("ferrule", store=store, rank=(rank + cycle // 2) % 3, world_size=3)
        if cycle % 2:
            dist.all_reduce(total := torch.ones(1))
            totals.append(total.item())
        dist.destroy_process_group()
    return totals


def test_a_group_is_founded_again_on_the_same_store(cluster):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    ranks = [cluster.spawn(again_and_again, rank, store.port) for rank in range(3)]
    assert [rank.result() for rank in ranks] == [[3, 3, 3]] * 3


def on_a_host_without_ipv4(folder):
    if ctypes.CDLL(None).unshare(CLONE_NEWNET) != 0:
        return "cannot make a network namespace"
    subprocess.run("ip link set lo up && ip address del 127.0.0.1/8 dev lo", shell=True, check=True)
    if "::1" not in subprocess.check_output(["ip", "address"], text=True):
        return "has no IPv6"
    totals = []

    def reduce(store, rank):
        founding = Founding(store, rank, range(2), "0", timedelta(minutes=1))
        group = (Backend if CAN_DERIVE_BACKEND else ProcessGroup)(founding, {})
        group.allreduce(total := torch.ones(1)).wait()
        totals.append(total.item())
        group.shutdown()

    for interface in ("", "lo"):
        os.environ["FERRULE_SOCKET_IFNAME"] = interface
        server = dist.TCPStore("::1", 0, is_master=True)
        for stores in (
            [server, dist.TCPStore("::1", server.port)],
            [dist.FileStore(f"{folder}/store-{interface}") for _ in range(2)],
        ):
            other = threading.Thread(target=reduce, args=(stores[1], 1))
            other.start()
            reduce(stores[0], 0)
            other.join()
    return totals


def test_a_host_needs_no_ipv4(cluster, tmp_path):
    totals = cluster.spawn(on_a_host_without_ipv4, tmp_path).result()
    if isinstance(totals, str):
        pytest.skip(f"this process {totals}")
    assert totals == [2] * 8
