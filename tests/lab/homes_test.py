"""The lab's own routers, firewalls and changes of address."""

import sys
from pathlib import Path
from typing import Any

from connections import PORT
from lab import Lab, Shape
from support import TIMEOUT_S, LabTest, Talker, main

SILENCE = {"error": "TimeoutError"}


class Host(Talker):
    def __init__(self, lab: Lab, name: str) -> None:
        program = Path(__file__).with_name("connections.py")
        super().__init__(lab, name, [sys.executable, program, name])
        self.answer()

    def dial(self, address: str) -> Any:
        return self.ask(f"dial {address} {TIMEOUT_S / 2}")

    def is_ignored_by(self, address: str) -> bool:
        return self.ask(f"dial {address} 0.2") == SILENCE


class Homes(LabTest):
    def test_hosts_in_homes_only_dial_out(self) -> None:
        lab = self.lab("abcd", one="b", two="cd")
        a, b, c, d = (Host(lab, name) for name in "abcd")
        link = lab.link("a", "b", Shape(delay_ms=1))
        self.assertEqual(lab.address("b"), lab.address("c"))
        self.assertEqual(c.dial(lab.address("a")), {"name": "a", "saw": lab.address("two")})
        self.assertEqual(link.carried_bytes(), 0)
        self.assertEqual(b.dial(lab.address("a")), {"name": "a", "saw": lab.public_address("b")})
        self.assertGreater(link.carried_bytes(), 0)
        self.assertEqual(d.dial(lab.address("b")), {"name": "c", "saw": lab.address("d")})
        self.assertTrue(a.is_ignored_by(lab.address("b")))
        self.assertTrue(a.is_ignored_by(lab.public_address("b")))
        self.assertTrue(b.is_ignored_by(lab.public_address("c")))
        lab.forward_port("d", PORT)
        self.assertEqual(b.dial(lab.address("two")), {"name": "d", "saw": lab.address("one")})

    def test_firewall(self) -> None:
        lab = self.lab("ab")
        a, b = Host(lab, "a"), Host(lab, "b")
        welcome = {"name": "b", "saw": lab.address("a")}
        self.assertEqual(a.dial(lab.address("b")), welcome)
        lab.firewall("b", "drop")
        self.assertEqual(a.ask("again 30"), welcome)
        self.assertTrue(a.is_ignored_by(lab.address("b")))
        self.assertEqual(b.dial(lab.address("a"))["name"], "a")
        self.assertEqual(b.dial(lab.address("b"))["name"], "b")
        lab.firewall("b", "reject", allow=[PORT + 1])
        self.assertEqual(a.dial(lab.address("b")), {"error": "ConnectionRefusedError"})
        lab.firewall("b", "drop", allow=[PORT])
        self.assertEqual(a.dial(lab.address("b")), welcome)
        lab.firewall("b", "accept")
        self.assertEqual(a.dial(lab.address("b")), welcome)

    def test_a_public_host_changes_its_address(self) -> None:
        lab = self.lab("ab")
        a, b = Host(lab, "a"), Host(lab, "b")
        link = lab.link("a", "b", Shape(delay_ms=1))
        old = lab.address("b")
        self.assertEqual(a.dial(old)["name"], "b")
        new = lab.change_address("b")
        self.assertEqual(a.ask("again 0.2"), SILENCE)
        self.assertTrue(a.is_ignored_by(old))
        carried = link.carried_bytes()
        self.assertEqual(a.dial(new)["name"], "b")
        self.assertEqual(b.dial(lab.address("a"))["saw"], new)
        self.assertGreater(link.carried_bytes(), carried)

    def test_a_home_and_its_host_change_their_addresses(self) -> None:
        lab = self.lab("ab", home="b")
        Host(lab, "a")
        b = Host(lab, "b")
        for moving in "home", "b":
            self.assertEqual(b.dial(lab.address("a"))["name"], "a")
            old = lab.address(moving)
            self.assertNotEqual(lab.change_address(moving), old)
            self.assertIn("error", b.ask("again 0.2"))
            self.assertEqual(b.dial(lab.address("a"))["saw"], lab.address("home"))


if __name__ == "__main__":
    main()
