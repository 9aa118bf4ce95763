"""Founds a group with PyTorch's ranks. Rank 0 runs the master, and the store tells the others."""

import atexit
import fcntl
import ipaddress
import json
import os
import secrets
import socket
import sys
import time
from typing import Any

import ferrule

_ANNOUNCEMENT = "ferrule/master"
_SIOCGIFADDR = 0x8915
_POLL_S = 0.02
_EXIT_PATIENCE_S = 10


def _store_address(store: Any) -> str:
    """The store's host as this rank resolves it; for a store without one, this rank's own host."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    host = getattr(store, "host", None) or socket.gethostname()
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM)
    except socket.gaierror:
        return "127.0.0.1"
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def _address_of(interface: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            answer = fcntl.ioctl(probe, _SIOCGIFADDR, interface.encode().ljust(256, b"\0"))
        except OSError as error:
            raise ferrule.InvalidArgument(
                f'the interface "{interface}" has no IPv4 address: {error.strerror}'
            ) from None
    return socket.inet_ntoa(answer[20:24])


def _master_host(store: Any, size: int) -> str:
    """Rank 0's address on the way to the store.

    On the store's own host its name often resolves to loopback. Then another rank's view of it
    counts, and only a group that is all on that host stays on loopback.
    """
    for rank in range(size):
        target = store.get(f"ferrule/store/{rank}").decode()
        if not ipaddress.ip_address(target).is_loopback:
            family = socket.AF_INET6 if ":" in target else socket.AF_INET
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((target, 9))  # This picks a route, and sends nothing.
                host = probe.getsockname()[0]
            return f"[{host}]" if ":" in host else str(host)
    return "127.0.0.1"


def found(group: Any, given: dict[str, Any]) -> tuple[ferrule.Communicator, ferrule.Master | None]:
    """`group` is what PyTorch tells a backend of a new group, and `given` are `JoinOptions`."""
    store, rank, size = group.store, group.group_rank, group.group_size
    deadline = time.monotonic() + group.timeout.total_seconds()
    global_rank = group.global_ranks_in_group[rank] if group.global_ranks_in_group else rank
    options: dict[str, Any] = {
        "name": f"global rank {global_rank} on {socket.gethostname()}",
        "port": 0,
        **given,
        "group": group.group_id[:48],
        "min_peers": size,
        "rank_key": rank,
        "join_timeout": group.timeout,
        "call_timeout": float("inf"),  # Each call brings its own.
        "master_timeout": 0,
    }
    secret = {key: options.pop(key) for key in ("secret", "secret_file") if options.get(key)}
    has_secret = secret or any(
        os.environ.get(name, "").strip() for name in ("FERRULE_SECRET", "FERRULE_SECRET_FILE")
    )
    # Without the user's secret, one from the store keeps strangers out. Encrypting with a key that
    # has crossed the network in the clear would gain nothing.
    options.setdefault("encrypt", bool(has_secret))
    store.set(f"ferrule/store/{rank}", _store_address(store))

    if rank == 0:
        interface = (
            options.get("interface") or os.environ.get("FERRULE_SOCKET_IFNAME", "")
        ).strip()
        host = _address_of(interface) if interface else _master_host(store, size)
        made = {} if has_secret else {"secret": secrets.token_hex(32)}
        credentials: dict[str, Any] = secret | made
        master = ferrule.Master(f"{host}:0", **credentials)
        store.set(_ANNOUNCEMENT, json.dumps([socket.gethostname(), master.address, made]))
        try:
            return ferrule.Communicator.join(master.address, **credentials, **options), master
        finally:
            store.delete_key(_ANNOUNCEMENT)

    while True:
        announced = store.get(_ANNOUNCEMENT)
        hostname, address, made = json.loads(announced)
        try:
            return ferrule.Communicator.join(address, **secret, **made, **options), None
        except (ferrule.Unreachable, ferrule.ProtocolError) as error:
            # The store can outlive a launch that died, and hold the announcement of its master.
            if store.check([_ANNOUNCEMENT]) and store.get(_ANNOUNCEMENT) != announced:
                continue
            if address.startswith("127.") and hostname != socket.gethostname():
                hint = f"rank 0 found no address of {hostname}; set FERRULE_SOCKET_IFNAME"
                raise ferrule.Unreachable(f"{error}: {hint}") from None
            if isinstance(error, ferrule.ProtocolError) or time.monotonic() > deadline:
                raise


_retired: list[ferrule.Master] = []
os.register_at_fork(after_in_child=_retired.clear)


def retire(master: ferrule.Master) -> None:
    """Keeps the master while other ranks are there. They need it to outlive each other."""
    _retired[:] = [each for each in (*_retired, master) if each.peers > 0]


@atexit.register
def _await_retired() -> None:
    if hasattr(sys, "last_value"):  # The script has crashed, and its launcher should hear at once.
        return
    deadline = time.monotonic() + _EXIT_PATIENCE_S
    while any(master.peers > 0 for master in _retired) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
