"""A publisher or a subscriber for publishing.py. It answers each line of its input with JSON.

The values are 16 bits wide, like bfloat16, and are a function of the commands so far.
"""

import json
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

import ferrule

TIMEOUT_S = 300


def seconds_of(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def publish(values: Any, state: ferrule.SharedState, options: dict[str, Any]) -> None:
    """A line is the share of the values to change, and then how many times to do that."""
    random, copy = np.random.default_rng(1), np.ones_like(values)
    with ferrule.Publisher.open(state, **options) as publisher:
        print("{}", flush=True)
        for line in sys.stdin:
            share, times = map(float, line.split())
            for _ in range(int(times)):
                if share == 1:
                    values[:] = random.integers(0, 1 << 16, len(values), np.uint16)
                else:
                    places = random.choice(len(values), int(share * len(values)), replace=False)
                    values[places] += 1
                state.revision += 1
                checksum = zlib.crc32(values)
                copy_s = seconds_of(lambda: np.copyto(copy, values))
                began, publish_s = time.monotonic(), seconds_of(publisher.publish)
            answer: dict[str, float] = {"bytes_sent": publisher.bytes_sent}
            answer["revision"] = state.revision
            if times:
                answer |= {"began": began, "copy_s": copy_s, "publish_s": publish_s}
                answer |= {"checksum": checksum}
            print(json.dumps(answer), flush=True)


def subscribe(values: Any, state: ferrule.SharedState, options: dict[str, Any]) -> None:
    """A line is the revision to wait for, or `check`."""
    with ferrule.Subscriber.open(state, **options) as subscriber:
        print("{}", flush=True)
        for line in sys.stdin:
            if line.strip() == "check":
                print(json.dumps({"checksum": zlib.crc32(values)}), flush=True)
                continue
            while state.revision != int(line):
                if not subscriber.update(timeout=TIMEOUT_S):
                    sys.exit(f"revision {int(line)} did not come")
            answer = {"ended": time.monotonic(), "bytes_received": subscriber.bytes_received}
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    role, length, given = sys.argv[1:]
    array = np.full(int(length) // 2, 0, np.uint16)
    work = publish if role == "publish" else subscribe
    work(array, ferrule.SharedState({"values": array}), json.loads(given))
