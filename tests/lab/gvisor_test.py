"""A long link between kernels that do not report the least round trip."""

import os
from unittest import mock

import network_test
from host import quirk
from lab import Shape, wait_until
from support import MIB, main


class Gvisor(network_test.Network):
    def test_long_link_streams_on_gvisor(self) -> None:
        lab = self.lab(["a", "b", "master"])
        lab.link("a", "b", Shape(delay_ms=10))
        with mock.patch.dict(os.environ, quirk("no_least_round_trip")):
            peers = self.join(lab)

        def has_spread() -> bool:
            self.all_reduce(peers, 8 * MIB)
            return all(network_test.busy_streams(peer) > 1 for peer in peers)

        wait_until(has_spread, "several streams to carry data", 10)


if __name__ == "__main__":
    main()
