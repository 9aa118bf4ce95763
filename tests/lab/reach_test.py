"""Peers that can only dial out, from behind NAT or a firewall, on the default options."""

import os
from collections.abc import Sequence
from unittest import mock

from lab import Lab, Link, Shape, wait_until
from support import MIB, GroupTest, Talker, ask_all, main

UPLINK = Shape(delay_ms=2, mbit_per_s=200)


class Reach(GroupTest):
    def reaches(self, lab: Lab) -> list[str]:
        return [peer["reach"] for peer in self.status(lab)["peers"]]

    def admit(self, members: Sequence[Talker], newcomer: Talker) -> list[Talker]:
        """The members work on, undisturbed, until the newcomer is in."""

        def is_in() -> bool:
            self.all_reduce(members, MIB)
            return ask_all(members, "admit") == [{"admitted": 1}] * len(members)

        wait_until(is_in, f"{newcomer.host} to be admitted")
        self.assertEqual(newcomer.answer(), {"rank": len(members)})
        return [*members, newcomer]

    def replace_last(self, lab: Lab, peers: Sequence[Talker], link: Link) -> list[Talker]:
        """Kills it in the middle of a call, and starts another on its host."""
        *survivors, victim = peers
        self.begin_call(peers, link)
        victim.process.kill()
        self.assert_right([peer.answer() for peer in survivors], attempts=None)
        peers = self.admit(survivors, self.start_peer(lab, victim.host))
        self.all_reduce(peers, MIB)
        self.assert_group(lab, [peer.host for peer in peers], [victim.host])
        return peers

    def test_two_homes_and_an_open_peer(self) -> None:
        lab = self.lab([*"abc", "master"], one="a", two="c")
        self.assertEqual(lab.address("a"), lab.address("c"))
        link = lab.link("c", "b", UPLINK)
        peers = self.join(lab)
        self.assertEqual(self.all_reduce(peers, MIB)[0]["epoch"], 1)
        self.assertEqual(self.reaches(lab), ["relayed", "open", "relayed"])
        self.replace_last(lab, peers, link)

    def test_only_homes_through_the_master_and_its_restart(self) -> None:
        self.enterContext(mock.patch.dict(os.environ, FERRULE_SECRET=os.urandom(16).hex()))
        lab = self.lab([*"abc", "master"], one="a", two="b", three="c")
        link = lab.link([*"abc"], "master", UPLINK)
        peers = self.join(lab, master_flags=["--relay"])
        self.assertEqual(self.all_reduce(peers, MIB)[0]["epoch"], 1)
        self.assertEqual(self.reaches(lab), ["relayed"] * 3)
        peers = self.replace_last(lab, peers, link)

        self.begin_call(peers, link)
        lab.masters["master"].kill()
        wait_until(lambda: not lab.run("master", ["ss", "-Hltn"]), "the master to end")
        lab.start_master("master", "--relay")
        self.assert_right([peer.answer() for peer in peers], attempts=None)
        self.assert_group(lab, "abc")
        self.replace_last(lab, peers, link)

    def test_the_error_says_what_to_do_and_that_works(self) -> None:
        lab = self.lab([*"abc", "master"], one="ab", two="c")
        members = self.join(lab, hosts="ab")
        newcomer = self.start_peer(lab, "c")

        def is_refused() -> bool:
            self.assertEqual(ask_all(members, "admit"), [{"admitted": 0}] * 2)
            self.assertEqual(self.all_reduce(members, 1024)[0]["epoch"], 1)
            return newcomer.has_answered(0.1)

        wait_until(is_refused, "the refusal")
        error = newcomer.answer()["error"]
        for advice in "port 48149", "advertise", "ferrule master --relay":
            self.assertIn(advice, error)

        lab.forward_port("c", 48149)
        outside = f"{lab.public_address('c')}:48149"
        self.all_reduce(self.admit(members, self.start_peer(lab, "c", "--advertise", outside)), MIB)

    def test_firewalls(self) -> None:
        lab = self.lab([*"abc", "master"])
        lab.firewall("b", "drop")
        lab.firewall("c", "reject")
        peers = self.join(lab)
        self.assertEqual(self.all_reduce(peers, MIB)[0]["epoch"], 1)
        self.assertEqual(self.reaches(lab), ["open", "relayed", "relayed"])


if __name__ == "__main__":
    main()
