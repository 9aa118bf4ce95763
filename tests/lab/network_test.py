"""Ferrule over the links of the lab, with peer.cpp on each host."""

from typing import Any

from lab import Shape, wait_until
from support import MIB, PROGRAMS, GroupTest, Talker, ask_all, main


def bytes_sent(peer: Talker, path: str) -> dict[tuple[int, int], int]:
    """By epoch and stream."""
    flows = (flow for flow in peer.ask("flows")["flows"] if flow["path"] == path)
    return {(flow["epoch"], flow["stream"]): flow["bytes_sent"] for flow in flows}


def busy_streams(peer: Talker) -> int:
    return sum(sent > 0 for sent in bytes_sent(peer, "primary").values())


class Network(GroupTest):
    def test_failover(self) -> None:
        lab = self.lab(["a", "b", "master"])
        primary = lab.link("a", "b", Shape(delay_ms=2, mbit_per_s=200))
        backup = lab.link("a", "b", Shape(delay_ms=2), network="backup")
        peers = self.join(lab, backup=True)
        epoch = self.all_reduce(peers, MIB)[0]["epoch"]
        self.assertLess(backup.carried_bytes(), MIB // 2)

        for peer in peers:
            peer.tell(f"all_reduce {64 * MIB}")
        wait_until(lambda: primary.carried_bytes() > 12 * MIB, "the operation to be under way")
        primary.cut()
        self.assertFalse(any(peer.has_answered() for peer in peers))
        answers = [peer.answer() for peer in peers]
        self.assert_right(answers)
        self.assertGreater(sum(answer["failovers"] for answer in answers), 0)
        self.assertGreater(sum(bytes_sent(peers[0], "backup").values()), MIB)

        def is_back_on_primary() -> bool:
            flows, on_backup = bytes_sent(peers[0], "primary"), backup.carried_bytes()
            self.assertEqual(self.all_reduce(peers, 4 * MIB)[0]["epoch"], epoch)
            now = bytes_sent(peers[0], "primary")
            grown = sum(max(sent - flows.get(key, 0), 0) for key, sent in now.items())
            return grown > MIB and backup.carried_bytes() - on_backup < MIB

        primary.restore()
        wait_until(is_back_on_primary, "traffic to return to the primary path", 60)

    def test_regions(self) -> None:
        hosts = ["east1", "west1", "east2", "west2", "east3", "west3"]
        lab = self.lab([*hosts, "master"])
        lab.link(hosts[::2], hosts[1::2], Shape(delay_ms=10, mbit_per_s=50))
        peers = self.join(lab)
        answers = ask_all(peers, "optimize_ring")
        self.assertNotIn("error", answers[0])
        self.assertEqual(answers, answers[:1] * 6)
        ring = answers[0]["ring"]
        self.assertCountEqual(ring, range(6))
        self.assertEqual(sum(ring[i] % 2 != ring[i - 1] % 2 for i in range(6)), 2, ring)
        self.all_reduce(peers, MIB)

    def test_sites(self) -> None:
        hosts = ["east1", "west1", "east2", "west2", "east3"]
        lab = self.lab([*hosts, "master"])
        link = lab.link([*hosts[::2], "master"], hosts[1::2], Shape(delay_ms=15, mbit_per_s=200))
        peers = self.join(lab)
        status = self.status(lab)
        self.assertEqual([peer["site_number"] for peer in status["peers"]], [0, 1, 0, 1, 0])
        [topology] = status["topologies"]
        self.assertEqual((topology["sites"], topology["hosts"]), (2, 5))
        self.assertGreater(topology["between_sites"]["round_trip_us"], 25_000)
        self.assertGreater(topology["between_sites"]["bytes_per_second"], 0)
        text = lab.run("master", [PROGRAMS / "ferrule", "status", "--master", self.master])
        self.assertRegex(text, r"BETWEEN SITES\n0 +auto +2 +5 .* ms")

        # The buffer crosses once each way. The best ring would carry 1.6 times as much.
        carried = link.carried_bytes()
        self.all_reduce(peers, 4 * MIB)
        self.assertLess(link.carried_bytes() - carried, 1.3 * 2 * 4 * MIB)

    def test_pair_that_cannot_connect(self) -> None:
        lab = self.lab(["a", "b", "c", "d", "master"])
        lab.link("b", "c", Shape()).cut()
        peers = self.join(lab, "--peer-timeout-ms=4000")
        self.assertEqual(self.all_reduce(peers, 8 * MIB)[0]["epoch"], 1)
        ring = ask_all(peers, "optimize_ring")[0]["ring"]
        self.assertEqual(abs(ring.index(1) - ring.index(2)), 2, ring)
        self.all_reduce(peers, 8 * MIB)

    def partition(self, near_master: int) -> tuple[list[Talker], list[Any]]:
        """Cuts five peers in two. Returns those on the master's side, and their next answers."""
        hosts = list("abcde")
        lab = self.lab([*hosts, "master"])
        link = lab.link([*hosts[:near_master], "master"], hosts[near_master:], Shape(delay_ms=1))
        peers = self.join(lab, "--peer-timeout-ms=2000", "--master-timeout-ms=4000")
        self.all_reduce(peers, MIB)
        link.cut()
        answers = ask_all(peers, f"all_reduce {MIB}")
        for answer in answers[near_master:]:
            self.assertIn("error", answer)
        return peers[:near_master], answers[:near_master]

    def test_partition_with_master_in_majority(self) -> None:
        peers, answers = self.partition(3)
        self.assert_right(answers, attempts=None)
        self.all_reduce(peers, MIB)

    def test_partition_with_master_in_minority(self) -> None:
        for answer in self.partition(2)[1]:
            self.assertIn("error", answer)

    def test_long_link_streams(self) -> None:
        lab = self.lab(["a", "b", "master"])
        lab.link("a", "b", Shape(delay_ms=50, mbit_per_s=2000))
        peers = self.join(lab)

        def has_spread() -> bool:
            self.all_reduce(peers, 32 * MIB)
            return all(busy_streams(peer) > 1 for peer in peers)

        wait_until(has_spread, "several streams to carry data")

    def test_lan_streams(self) -> None:
        peers = self.join(self.lab(["a", "b", "master"]))
        for _ in range(3):
            self.all_reduce(peers, 32 * MIB)
        for peer in peers:
            self.assertEqual(len(bytes_sent(peer, "primary")), 1)

    def test_bottleneck(self) -> None:
        lab = self.lab(["a", "b", "c", "d", "master"])
        lab.link("b", "c", Shape(mbit_per_s=100), back=Shape())
        peers = self.join(lab)
        named = []

        def names_a_link() -> bool:
            self.all_reduce(peers, 8 * MIB)
            links = self.status(lab)["links"]
            named.extend((link["from"], link["to"]) for link in links if link["bottleneck"])
            return bool(named)

        wait_until(names_a_link, "a bottleneck in the status")
        self.assertEqual(named, [(1, 2)])


if __name__ == "__main__":
    main()
