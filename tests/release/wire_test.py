"""This build and a release of another wire version refuse each other, and name both versions.

The release's side is replayed from what record_wire.py saw it send.
"""

import json
import os
import re
import unittest

import releases
import stand_in
from programs import BUILD, running_master

RELEASE = releases.find(os.environ["RELEASE"])
RECORDINGS = json.loads((RELEASE.fixtures / "wire.json").read_text())
THEIRS = bytes.fromhex(RECORDINGS["clear"]["hello"])[2]
FRAME_HEADER = (releases.ROOT / "engine/net/frame.h").read_text()
OURS = int(re.search(r"wire_version = (\d+)", FRAME_HEADER)[1])

CLIENTS = {
    "status": [BUILD / "bin/ferrule", "status"],
    "join": [BUILD / "bin/example-train", "--port=0"],
}


class Wire(unittest.TestCase):
    def test_the_version_differs_if_the_wire_does(self):
        self.assertEqual(OURS == THEIRS, RELEASE.same_wire, f"versions {THEIRS} and {OURS}")

    def test_our_master_tells_its_client_our_version(self):
        """The release makes its error from the first three bytes."""
        for name, recording in RECORDINGS.items():
            secret, hello = recording["secret"], bytes.fromhex(recording["hello"])
            with self.subTest(name), running_master(FERRULE_SECRET=secret) as address:
                reply = stand_in.ask(address, secret, hello)
                self.assertEqual(reply[:3], stand_in.MAGIC + bytes([OURS]))
                is_welcome = reply[3] == hello[3]
                self.assertEqual(is_welcome, RELEASE.same_wire)

    def test_our_clients_name_both_versions_when_its_master_refuses(self):
        if RELEASE.same_wire:
            return
        for name, recording in RECORDINGS.items():
            secret, refusal = recording["secret"], bytes.fromhex(recording["refusal"])
            for client, command in CLIENTS.items():
                with self.subTest(name, client=client):
                    hello, status, error = stand_in.answer(command, secret, refusal)
                    self.assertEqual(hello[:3], stand_in.MAGIC + bytes([OURS]))
                    self.assertNotEqual(status, 0)
                    self.assertRegex(error, rf"version {THEIRS} of the protocol.* speak {OURS}\b")


if __name__ == "__main__":
    unittest.main()
