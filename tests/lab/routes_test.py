"""Networks on which the plain way to a peer does not work, or does not last."""

import subprocess
import time

from lab import Shape
from support import MIB, PROGRAMS, GroupTest, Talker, main

FORGETFUL_FIREWALL = """
nft 'add table ip f; add chain ip f input { type filter hook input priority 0; }
     add rule ip f input ct state established accept
     add rule ip f input tcp flags & (syn|ack) == syn accept
     add rule ip f input meta l4proto tcp drop'
echo 2 >/proc/sys/net/netfilter/nf_conntrack_tcp_timeout_established
echo 0 >/proc/sys/net/netfilter/nf_conntrack_tcp_loose
"""


class Routes(GroupTest):
    def test_a_relay_leaves_the_two_hosts(self) -> None:
        lab = self.lab([*"abc", "master"])
        lab.link("a", "b", Shape()).cut()
        peers = self.join(lab, "--peer-timeout-ms=2000", each=4)
        self.assertEqual(self.all_reduce(peers, MIB)[0]["epoch"], 1)

    def test_an_idle_link_outlasts_a_firewalls_memory(self) -> None:
        lab = self.lab([*"ab", "master"])
        lab.run("b", ["sh", "-ec", FORGETFUL_FIREWALL])
        peers = self.join(lab, "--peer-timeout-ms=2000")
        self.all_reduce(peers, MIB)
        time.sleep(3.5)  # The pause is what is tested.
        self.assertEqual(self.all_reduce(peers, MIB)[0]["epoch"], 1)

    def test_a_peer_that_reaches_the_master_by_loopback(self) -> None:
        for wildcard, loopback in ("0.0.0.0", "127.0.1.1"), ("[::]", "[::1]"):
            lab = self.lab("ab")
            master = [PROGRAMS / "ferrule", "master", "--listen", wildcard, "--insecure", "--quiet"]
            lab.start("b", [*master, "--founding-delay=0"], stdout=subprocess.DEVNULL)
            lab.await_listener("b", 48148)
            peers = []
            for host, address in ("a", lab.address("b")), ("b", loopback), ("b", loopback):
                flags = ["--master", address, "--peers", 3, "--rank-key", len(peers)]
                peers.append(Talker(lab, host, [PROGRAMS / "ferrule-lab-peer", *flags]))
            self.assertEqual([peer.answer() for peer in peers], [{"rank": r} for r in range(3)])
            self.assertEqual(self.all_reduce(peers, MIB)[0]["epoch"], 1)


if __name__ == "__main__":
    main()
