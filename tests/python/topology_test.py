"""The topology and its options, with NumPy alone. Labels make the sites."""

import os

import numpy as np
import pytest

import ferrule


def in_two_sites(master: str, rank: int, typed: str) -> tuple[ferrule.Topology, ferrule.Topology]:
    if rank == 1:
        os.environ["FERRULE_TOPOLOGY"] = typed
    with ferrule.Communicator.join(
        master, min_peers=4, rank_key=rank, port=0, site="abab"[rank], algorithm="Hierarchical"
    ) as comm:
        exact = np.arange(4096, dtype=np.float32) ** 2
        comm.all_reduce(values := exact.copy(), "avg", quantize="int8", between_sites=True)
        assert 0 < np.abs(values - exact).max() < exact.max() / 100
        with comm.split(rank % 2) as part:
            part.all_reduce(values := exact.copy(), "avg", quantize="int8", between_sites=True)
            np.testing.assert_array_equal(values, exact)
            return comm.topology, part.topology


@pytest.mark.parametrize(("typed", "fixed"), [(" Fixed\n", True), ("AUTOMATIC", False)])
def test_all_members_and_their_parts_see_the_topology(cluster, typed, fixed):
    peers = [cluster.spawn(in_two_sites, cluster.address, rank, typed) for rank in range(4)]
    wholes, parts = zip(*(peer.result() for peer in peers), strict=True)
    [whole] = set(wholes)
    assert (whole.site_of, whole.fixed, len(whole.host_of)) == ((0, 1, 0, 1), fixed, 4)
    assert {(part.site_of, part.fixed) for part in parts} == {((0, 0), fixed)}
    if fixed:
        assert whole.within_sites.round_trip == 0 < whole.between_sites.round_trip < 1


@pytest.mark.parametrize(("option", "fixed"), [("fixed ", True), ("Automatic", False)])
def test_a_lone_peer_is_one_site_of_one_host(cluster, option, fixed):
    with ferrule.Communicator.join(cluster.address, port=0, topology=option) as comm:
        nothing = ferrule.TopologyLevel(0, 0)
        assert comm.topology == ferrule.Topology((0,), (0,), nothing, nothing, fixed)


def test_bad_values_are_named(cluster, monkeypatch):
    with pytest.raises(ferrule.InvalidArgument, match="`topology` is 'flat'.*auto, fixed"):
        ferrule.Communicator.join(cluster.address, topology="flat")
    with pytest.raises(ferrule.InvalidArgument, match="`relay` has the wrong type"):
        ferrule.Master("127.0.0.1:0", relay="no")
    with pytest.raises(ferrule.InvalidArgument, match="no address"):
        ferrule.Master("127.0.0.1:0", relay=True, backup="no address")
    monkeypatch.setenv("FERRULE_TOPOLOGY", "flat")
    with pytest.raises(ferrule.InvalidArgument, match='FERRULE_TOPOLOGY is "flat".*auto, fixed'):
        ferrule.Communicator.join(cluster.address)
