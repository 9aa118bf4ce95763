"""Peers whose way to the master changes in the middle of a run, on the default options."""

import itertools

from lab import Lab, Shape
from support import MIB, GroupTest, main

SLOW = Shape(mbit_per_s=200)


class Roaming(GroupTest):
    def test_the_line_to_the_master_fails_over(self) -> None:
        lab = self.lab([*"abc", "master"])
        primary = [lab.link(*pair, SLOW) for pair in itertools.combinations(lab.hosts, 2)]
        flags = ["--backup", lab.address("master", "backup")]
        peers = self.join(lab, backup=True, master_flags=flags)
        self.begin_call(peers, primary[0])
        for link in primary:
            link.cut()
        self.assert_right([peer.answer() for peer in peers])

        # Only the master can tell the survivors to go on.
        peers.pop().process.kill()
        for peer in peers:
            peer.tell(f"all_reduce {MIB}")
        self.assert_right([peer.answer() for peer in peers], attempts=None)
        self.assert_group(lab, "ab", "c")

    def carries_on(self, lab: Lab, moving: str) -> None:
        link = lab.link("a", "b", SLOW)
        peers = self.join(lab)
        self.begin_call(peers, link)
        lab.change_address(moving)
        self.assert_right([peer.answer() for peer in peers], attempts=None)
        self.all_reduce(peers, MIB)
        self.assert_group(lab, "abc")

    def test_a_peer_gets_a_new_address(self) -> None:
        self.carries_on(self.lab([*"abc", "master"]), "b")

    def test_a_home_gets_a_new_address(self) -> None:
        self.carries_on(self.lab([*"abc", "master"], home="b"), "home")


if __name__ == "__main__":
    main()
