"""Options as keyword arguments. <ferrule/options.h> has their meanings and defaults."""

import math
import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeAlias, TypedDict

from ferrule._errors import InvalidArgument
from ferrule._memory import Array
from ferrule._streams import Stream

Seconds: TypeAlias = float | timedelta


class MasterOptions(TypedDict, total=False):
    founding_delay: Seconds
    allow_minority: bool
    secret: str | None
    secret_file: str | os.PathLike[str] | None
    insecure: bool
    debug: bool
    relay: bool
    backup: str


class JoinOptions(TypedDict, total=False):
    min_peers: int
    group: str
    name: str
    site: str
    rank_key: int
    connect_timeout: Seconds
    join_timeout: Seconds
    peer_timeout: Seconds
    master_timeout: Seconds
    call_timeout: Seconds
    port: int
    interface: str
    advertise: str
    backup: str
    advertise_backup: str
    secret: str | None
    secret_file: str | os.PathLike[str] | None
    encrypt: bool
    checksums: bool
    streams: int
    max_in_flight_bytes: int
    engine: str
    transport: str
    algorithm: str
    zero_copy: str
    reactors: int
    cores: Sequence[int]
    debug: bool
    topology: str


class TopicOptions(TypedDict, total=False):
    topic: str
    name: str
    site: str
    shard: int
    shards: int
    connect_timeout: Seconds
    peer_timeout: Seconds
    port: int
    interface: str
    advertise: str
    secret: str | None
    secret_file: str | os.PathLike[str] | None
    debug: bool


class CallOptions(TypedDict, total=False):
    on_peer_loss: str
    restore: bool
    scale: float
    quantize: str | None
    rounding: str
    residual: Array | None
    timeout: Seconds | None
    between_sites: bool
    top_k: float | None
    value_bits: int
    stream: Stream | None
    stream_ordered: bool
    factor: Array | None
    leave_on_failure: bool


# In the order of the C++ enumerators.
CHOICES = {
    "op": ("sum", "avg", "prod", "min", "max", "bit_and", "bit_or", "bit_xor", "premul_sum"),
    "quantize": ("none", "int8", "int4", "int8_zero_point", "int4_zero_point", "bf16"),
    "rounding": ("nearest", "stochastic"),
    "on_peer_loss": ("fail", "retry", "resume"),
    "strategy": ("popular", "receive_only", "send_only"),
    "engine": ("auto", "io_uring", "epoll"),
    "transport": ("auto", "tcp"),
    "algorithm": ("auto", "ring", "doubling", "halving", "tree", "direct", "hierarchical"),
    "topology": ("auto", "fixed"),
    "zero_copy": ("auto", "always", "never"),
}
_LONGEST_MS = 1e15


def choose(option: str, value: object) -> int:
    names = CHOICES[option]
    name = str(value).strip().lower()
    try:
        return names.index("auto" if name == "automatic" else name)
    except ValueError:
        raise InvalidArgument(
            f"`{option}` is {value!r}, and not one of {', '.join(names)}"
        ) from None


def milliseconds(option: str, value: Seconds) -> int:
    try:
        seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
        return math.ceil(min(seconds * 1000, _LONGEST_MS))
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgument(f"`{option}` is {value!r}, and not a number of seconds") from None


def for_native(options: Mapping[str, Any]) -> dict[str, Any]:
    """None stands for the default."""
    result = {}
    for key, value in options.items():
        if value is None:
            continue
        if key in CHOICES:
            value = choose(key, value)
        elif key.endswith(("timeout", "delay")):
            value = milliseconds(key, value)
        elif key == "secret_file" and isinstance(value, os.PathLike):
            value = os.fspath(value)
        result[key] = value
    return result
