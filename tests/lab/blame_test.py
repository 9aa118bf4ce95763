"""Black holes for packets of full size, which let small ones and the master's heartbeats pass."""

from lab import Lab
from support import MIB, GroupTest, ask_all, main

TIMEOUT = "--peer-timeout-ms=1000"


def add_black_hole(lab: Lab, host: str, *toward: str) -> None:
    others = ", ".join(lab.address(other) for other in toward)
    rules = ["add table ip hole"]
    for hook, end in ("input", "saddr"), ("output", "daddr"):
        rules.append(f"add chain ip hole {hook} {{ type filter hook {hook} priority 0; }}")
        rules.append(f"add rule ip hole {hook} ip {end} {{ {others} }} meta length > 1000 drop")
    lab.run(host, ["nft", "; ".join(rules)])


class Blame(GroupTest):
    def only_the_sick_host_goes(self, sick: str, each: int) -> None:
        lab = self.lab([*"abc", "master"])
        peers = self.join(lab, TIMEOUT, each=each)
        self.all_reduce(peers, MIB)
        add_black_hole(lab, sick, *(host for host in "abc" if host != sick))
        answers = dict(zip(peers, ask_all(peers, f"all_reduce {MIB}"), strict=True))
        for peer in peers:
            if peer.host == sick:
                self.assertIn("evicted", answers.pop(peer).get("error", "it stayed"))
        self.assert_right(list(answers.values()), attempts=None)

    def test_one_peer(self) -> None:
        self.only_the_sick_host_goes("a", 1)

    def test_a_host_with_two_peers(self) -> None:
        self.only_the_sick_host_goes("b", 2)

    def test_a_bad_path_is_bypassed(self) -> None:
        lab = self.lab([*"abc", "master"])
        peers = self.join(lab, TIMEOUT)
        add_black_hole(lab, "a", "b")
        self.assert_right(ask_all(peers, f"all_reduce {MIB}"), attempts=None)
        self.all_reduce(peers, MIB)

    def test_a_master_that_relays_is_the_last_way_round(self) -> None:
        lab = self.lab([*"ab", "master"])
        peers = self.join(lab, TIMEOUT, master_flags=["--relay"])
        add_black_hole(lab, "a", "b")
        self.assert_right(ask_all(peers, f"all_reduce {MIB}"), attempts=None)
        self.all_reduce(peers, MIB)

    def test_of_two_hosts_neither_goes(self) -> None:
        lab = self.lab([*"ab", "master"])
        peers = self.join(lab, TIMEOUT)
        add_black_hole(lab, "a", "b")
        for answer in ask_all(peers, f"all_reduce {MIB}"):
            self.assertIn("no member could be blamed", answer["error"])
        lab.run("a", ["nft", "delete table ip hole"])
        self.assert_right(ask_all(peers, f"all_reduce {MIB}"), attempts=None)


if __name__ == "__main__":
    main()
