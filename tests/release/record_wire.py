"""Records how a release opens a connection, and how it refuses another version.

    PYTHONPATH=tests/docs BUILD=FOLDER python tests/release/record_wire.py COMMIT

FOLDER is a build of that commit.
"""

import json
import sys

import releases
import stand_in
from programs import BUILD, running_master

SECRETS = {"clear": "", "tls": "the secret of this test"}
UNKNOWN_VERSION = 255


def record(secret):
    # The client gets these three bytes alone, which shows that it needs no more to name a version.
    start = stand_in.MAGIC + bytes([UNKNOWN_VERSION])
    hello, _, error = stand_in.answer([BUILD / "bin/ferrule", "status"], secret, start)
    assert f"version {UNKNOWN_VERSION} of the protocol, and we speak {hello[2]}" in error, error
    with running_master(FERRULE_SECRET=secret) as address:
        refusal = stand_in.ask(address, secret, start + hello[len(start) :])
    return {"secret": secret, "hello": hello.hex(), "refusal": refusal.hex()}


if __name__ == "__main__":
    folder = releases.find(sys.argv[1]).fixtures
    folder.mkdir(parents=True, exist_ok=True)
    recordings = {name: record(secret) for name, secret in SECRETS.items()}
    (folder / "wire.json").write_text(json.dumps(recordings, indent=2) + "\n")
