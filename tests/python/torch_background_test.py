"""Joiners that fetch the run's state while the members train on.

Files in a folder pace the peers. The members make several rounds while the joiner holds only the
outer state from before those, so it can get level only by replaying their means.
"""

import _thread
import contextlib
import copy
import os
import signal
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from elastic_support import draw, record_warnings, results_of, wrap
from support import die, eventually
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ferrule
from ferrule.torch import _sponsor
from ferrule.torch._feeds import Feed, Feeds, Subscription
from ferrule.torch._follower import Follower
from ferrule.torch._layout import Fragment
from ferrule.torch._loop_communicator import own_calls
from ferrule.torch._offer import decode, encode
from ferrule.torch._outer import Arrival
from ferrule.torch._replay import Replay
from ferrule.torch._rounds import Rounds
from ferrule.torch._sync import Sync

WIDTH = 768
LAYER_BYTES = 4 * WIDTH * WIDTH
INVITED_AT, AHEAD_AT = 6, 24  # Steps that end a round of each method that counts them.


def make_model(name, base_seed=None, width=WIDTH):
    """With `base_seed`, the large layer is frozen."""
    torch.manual_seed(ord(name))
    model = nn.Sequential(nn.Linear(8, width), nn.Linear(width, width), nn.Linear(width, 1))
    model.register_buffer("origin", torch.tensor(ord(name)))
    if base_seed is not None:
        model[1].weight.data = draw(base_seed, width, width) / width
        model[1].weight.requires_grad_(False)
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return model


def before(owner, name, action):
    call = getattr(owner, name)
    setattr(owner, name, lambda *given: (action(*given), call(*given))[1])


def after(owner, name, action):
    call = getattr(owner, name)
    setattr(owner, name, lambda *given: (call(*given), action(*given))[0])


class Peer:
    """A process's model and wrapper, and what it has seen."""

    def __init__(self, shard, name, plan, base_seed=None):
        self.shard, self.name, self.plan, self.own_steps = shard, name, plan, 0
        self.model = make_model(name, base_seed)
        trained = [each for each in self.model.parameters() if each.requires_grad]
        self.inner = torch.optim.AdamW(trained, 1e-4)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.inner, 0.999)
        self.seen = SimpleNamespace(diverged=[], sync_bytes=[], appended=[], fetched_bytes=0)
        self._warnings = record_warnings()
        transfer = Sync.transfer

        def watched_transfer(sync):
            sent = sum(sync._group.statistics().bytes_sent)
            transfer(sync)
            self.seen.sync_bytes.append(sum(sync._group.statistics().bytes_sent) - sent)
            self.seen.diverged += sync.diverged

        def count_bytes(feed):
            self.seen.fetched_bytes += feed.bytes_received

        Sync.transfer = watched_transfer
        before(Feed, "append", lambda _, arrays: self.seen.appended.extend(arrays))
        before(Subscription, "close", count_bytes)

    def tell(self, event):
        (self.plan.folder / f"{event} {self.shard}").touch()

    def has_heard(self, event):
        return (self.plan.folder / f"{event} {self.shard}").exists()

    def hear(self, event):
        eventually(lambda: self.has_heard(event))

    def join(self, **options):
        options |= {"name": self.name, "scheduler": self.scheduler, "may_found": True}
        self.trainer = wrap(self.plan.method, self.model, self.inner, self.plan.master, **options)
        self.seen.entered_at, self.seen.position = self.trainer.steps, self.scheduler.last_epoch
        steps = (int(each["step"]) for each in self.inner.state.values())
        self.seen.inner_steps = max(steps, default=0)

    def step(self):
        self.trainer.zero_grad()
        self.model(draw(self.own_steps + 1000 * ord(self.name), 2, 8)).square().mean().backward()
        self.trainer.step()
        self.own_steps += 1

    def train_to(self, step):
        while self.trainer.steps < step:
            self.step()

    def await_request(self):
        """Rounds by the clock do not wait for the loop, so there it just trains on."""
        if self.plan.method != "timed":
            eventually(self.someone_waits)

    def someone_waits(self):
        with own_calls(), contextlib.suppress(ferrule.PeerLost):  # It is no call of the loop's.
            return self.trainer.communicator.count_waiting().waiting

    def set_the_end(self):
        if self.shard == 0:
            (self.plan.folder / f"last-{(self.trainer.steps // 6 + 3) * 6}").touch()
        self.tell("in")

    def finish(self, after_step=lambda: None):
        while all(self.trainer.steps < int(n.name[5:]) for n in self.plan.folder.glob("last-*")):
            self.step()
            after_step()
        self.trainer.close()
        assert not [each for each in threading.enumerate() if each.name == "ferrule-sponsor"]
        whole = (getattr(n, "full_tensor", n.detach)().detach() for n in self.model.parameters())
        self.seen.bits = hash(tuple(torch.cat([n.flatten() for n in whole]).tolist()))
        self.seen.origin = chr(self.model.origin)
        self.seen.warnings = [each for each in self._warnings() if "closing drops" not in each]
        return self.seen


def plan_for(cluster, method="diloco"):
    return SimpleNamespace(master=cluster.address, folder=cluster.folder, method=method)


def get_ahead(shard, name, plan, members=1, base_seed=None, **options):
    peer = Peer(shard, name, plan, base_seed)
    peer.join(min_peers=members, **options)
    peer.train_to(INVITED_AT)
    peer.tell("invited")
    peer.hear("has base")
    peer.train_to(max(AHEAD_AT, peer.trainer.steps + 1))
    peer.tell("ahead")
    return peer


def member(shard, name, plan, members=1, base_seed=None):
    peer = get_ahead(shard, name, plan, members, base_seed)
    peer.await_request()
    return peer.finish()


def joiner(shard, name, plan, options=(), base_seed=None, with_base=None):
    peer = Peer(shard, name, plan, base_seed)

    def hold_back(*_):
        if not peer.has_heard("has base"):
            peer.tell("has base")
            if with_base is not None:
                with_base()
            peer.hear("ahead")

    if plan.method == "averaging":
        after(Follower, "_fetch_frozen", hold_back)
    else:
        before(Replay, "advance", hold_back)
    peer.hear("invited")
    peer.join(**dict(options))
    peer.set_the_end()
    return peer.finish()


def assert_level(members, newcomer, most_bytes=LAYER_BYTES / 20):
    """The syncs have found nothing to move, and have handed over nothing large."""
    assert newcomer.diverged == []
    for each in members:
        assert each.bits == newcomer.bits
        assert max(each.sync_bytes[1:]) < most_bytes
    assert newcomer.origin == members[0].origin != "c"
    assert newcomer.position == newcomer.entered_at


# The joiner asks at step 24. With streaming, the poll that is under way then may find it or not.
ENTRIES = {"diloco": [27], "sparse": [27], "overlap": [30]}
ENTRIES |= {"streaming": [26, 29], "sparse_streaming": [29, 32]}


@pytest.mark.parametrize("method", [*ENTRIES, "timed"])
def test_a_joiner_replays_the_rounds_that_it_has_missed(cluster, method):
    plan = plan_for(cluster, method)
    peers = [cluster.spawn(member, 0, name, plan, 2) for name in "ab"]
    *members, newcomer = results_of([*peers, cluster.spawn(joiner, 0, "c", plan)])
    assert_level(members, newcomer)
    assert any("mean 1" in each.appended for each in members)
    if method != "timed":
        assert any("mean 5" in each.appended for each in members)
        assert newcomer.entered_at in ENTRIES[method]
        assert newcomer.inner_steps == INVITED_AT
        assert newcomer.warnings == members[0].warnings == []


@pytest.mark.parametrize("method", ["diloco", "streaming"])
def test_each_shard_of_a_site_follows_its_own_group(cluster, method):
    plan = plan_for(cluster, method)
    sites = cluster.spawn_torch(2, member, "a", plan) + cluster.spawn_torch(2, joiner, "c", plan)
    results = results_of(sites)
    for shard in range(2):
        assert_level([results[shard]], results[2 + shard])
        assert results[2 + shard].entered_at in ENTRIES[method]


def test_a_joiner_may_do_without_the_inner_optimiser(cluster):
    plan, options = plan_for(cluster), {"fetch_inner_state": False}
    sponsor, newcomer = results_of(
        [cluster.spawn(member, 0, "a", plan), cluster.spawn(joiner, 0, "c", plan, options)]
    )
    assert_level([sponsor], newcomer)
    assert newcomer.inner_steps == 0
    assert not any("optimiser" in name for name in sponsor.appended)


def idle_member(plan):
    peer = Peer(0, "a", plan)
    peer.join()
    peer.train_to(INVITED_AT)
    peer.tell("invited")
    peer.tell("has base")
    peer.await_request()
    return peer.finish()


@pytest.mark.parametrize("fetches_inner", [True, False])
def test_a_joiner_may_keep_to_the_blocking_join(cluster, fetches_inner):
    plan = plan_for(cluster)
    options = {"background_join": False, "fetch_inner_state": fetches_inner}
    sponsor, newcomer = results_of(
        [cluster.spawn(idle_member, plan), cluster.spawn(joiner, 0, "c", plan, options)]
    )
    assert sponsor.bits == newcomer.bits and sponsor.appended == []
    assert (newcomer.entered_at, newcomer.inner_steps) == (9, 9 * fetches_inner)
    assert round(max(sponsor.sync_bytes) / LAYER_BYTES) == 2 + 2 * fetches_inner


def test_a_joiner_gets_level_with_members_that_do_not_step(cluster):
    plan = plan_for(cluster)
    sponsor, newcomer = results_of(
        [cluster.spawn(idle_member, plan), cluster.spawn(joiner, 0, "c", plan)]
    )
    assert_level([sponsor], newcomer)


@pytest.mark.parametrize("method", ["averaging", "diloco"])
@pytest.mark.parametrize("has_the_base", [False, True])
def test_a_frozen_base_moves_in_the_background_if_at_all(cluster, method, has_the_base):
    plan = plan_for(cluster, method)
    sponsor, newcomer = results_of(
        [
            cluster.spawn(member, 0, "a", plan, 1, 1),
            cluster.spawn(joiner, 0, "c", plan, {}, 1 if has_the_base else 2),
        ]
    )
    assert sponsor.bits == newcomer.bits and newcomer.entered_at > AHEAD_AT
    assert "1.weight" not in newcomer.diverged and max(sponsor.sync_bytes) < LAYER_BYTES / 10
    assert ("1.weight" in sponsor.appended) != has_the_base
    assert round(newcomer.fetched_bytes / LAYER_BYTES) == (not has_the_base)


def member_with_calls(plan, first_call_at):
    peer = get_ahead(0, "a", plan)
    peer.await_request()
    return peer.finish(lambda: count_members(peer, first_call_at))


def count_members(peer, first_call_at):
    if peer.trainer.steps >= first_call_at:
        peer.trainer.communicator.all_reduce(count := torch.ones(1), on_peer_loss="retry")
        assert count == len(peer.trainer.communicator.members)
        if peer.trainer.steps == first_call_at:
            assert count == 1
            peer.await_request()


def joiner_with_calls(plan):
    after(Peer, "step", lambda peer: count_members(peer, 0))
    return joiner(0, "c", plan)


# The second loop makes its first call while the joiner is a guest, which then has to come again.
@pytest.mark.parametrize(("first_call_at", "entry"), [(25, 27), (27, 30)])
def test_a_loop_with_calls_of_its_own_admits_after_a_mean(cluster, first_call_at, entry):
    plan = plan_for(cluster)
    sponsor, newcomer = results_of(
        [
            cluster.spawn(member_with_calls, plan, first_call_at),
            cluster.spawn(joiner_with_calls, plan),
        ]
    )
    assert_level([sponsor], newcomer)
    assert newcomer.entered_at == entry


def member_that_pauses_beside_a_guest(plan):
    peer = get_ahead(0, "a", plan)
    peer.await_request()
    peer.train_to(AHEAD_AT + 3)
    group = peer.trainer.communicator
    assert group.size == len(group.members) == 1 and group.census().peers_in_group == 2
    paused = time.monotonic()
    eventually(lambda: time.monotonic() > paused + 3)
    return peer.finish()


def test_a_guest_is_hidden_from_the_loop_and_outwaits_its_call_timeout(cluster):
    plan, options = plan_for(cluster), {"peer_timeout": 1, "call_timeout": 1.1}
    sponsor, newcomer = results_of(
        [
            cluster.spawn(member_that_pauses_beside_a_guest, plan),
            cluster.spawn(joiner, 0, "c", plan, options),
        ]
    )
    assert_level([sponsor], newcomer)
    assert newcomer.entered_at == AHEAD_AT + 3 and sponsor.warnings == []


def member_that_rolls_back(plan):
    peer = Peer(0, "a", plan)
    peer.join()
    peer.train_to(3)
    saved = copy.deepcopy((peer.model.state_dict(), peer.trainer.state_dict()))
    peer.train_to(INVITED_AT)
    peer.tell("invited")
    peer.hear("has base")
    peer.model.load_state_dict(saved[0])
    peer.trainer.load_state_dict(saved[1])
    peer.train_to(9)
    peer.tell("ahead")
    peer.await_request()
    return peer.finish()


def test_a_joiner_drops_an_inner_state_from_before_a_load(cluster):
    plan = plan_for(cluster)
    sponsor, newcomer = results_of(
        [cluster.spawn(member_that_rolls_back, plan), cluster.spawn(joiner, 0, "c", plan)]
    )
    assert sponsor.bits == newcomer.bits
    assert newcomer.inner_steps == newcomer.entered_at == 12


def mortal_member(name, plan):
    """Whichever of two is the first sponsor dies in the second round that the joiner misses."""

    def strike(peer):
        if peer.trainer.steps == INVITED_AT + 4 and peer.seen.appended:
            die()

    before(Peer, "step", strike)
    return member(0, name, plan, 2)


def test_a_joiner_whose_sponsor_dies_finds_another(cluster):
    plan = plan_for(cluster)
    peers = [cluster.spawn(mortal_member, name, plan) for name in "ab"]
    *members, newcomer = results_of([*peers, cluster.spawn(joiner, 0, "c", plan)])
    [survivor] = filter(None, members)
    assert_level([survivor], newcomer)
    assert "outer weights" in survivor.appended
    assert not any("optimiser" in name for name in survivor.appended)


def last_member(plan):
    get_ahead(0, "a", plan).trainer.close()
    (plan.folder / "gone").touch()


def orphan(plan):
    own = make_model("c")[1].weight
    after(Peer, "join", lambda peer: torch.testing.assert_close(peer.model[1].weight, own))
    return joiner(0, "c", plan, with_base=lambda: eventually((plan.folder / "gone").exists))


def test_a_joiner_that_is_left_alone_founds_a_run_from_its_own_state(cluster):
    plan = plan_for(cluster)
    _, founder = results_of([cluster.spawn(last_member, plan), cluster.spawn(orphan, plan)])
    assert (founder.entered_at, founder.inner_steps) == (0, 0)


def member_that_outlives_a_joiner(plan):
    open_feeds, open_feed = set(), Feeds.open
    Feeds.open = lambda *given: (feed := open_feed(*given), open_feeds.add(feed))[0]
    after(Feed, "close", open_feeds.discard)
    peer = get_ahead(0, "a", plan)
    eventually(lambda: not open_feeds)
    peer.set_the_end()
    return peer.finish()


def failing_joiner(plan, fault):
    return joiner(0, "c", plan, {"peer_timeout": 1}, None, lambda: os.kill(os.getpid(), fault))


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_a_sponsor_trains_on_and_closes_its_feeds_when_a_joiner_fails(cluster, fault):
    plan = plan_for(cluster)
    cluster.spawn(failing_joiner, plan, fault)
    sponsor = cluster.spawn(member_that_outlives_a_joiner, plan).result()
    assert "outer weights" in sponsor.appended and sponsor.warnings == []


def member_that_outlives_a_guest(plan):
    peer = get_ahead(0, "a", plan)
    peer.await_request()
    peer.set_the_end()
    seen = peer.finish()
    return seen.bits, peer.trainer.contributors


def dying_guest(plan):
    before(Rounds, "attend_mean", lambda *_: die())
    return joiner(0, "c", plan)


def lone_member(plan):
    peer = Peer(0, "a", plan)
    peer.join(group="alone")
    peer.hear("in")
    return peer.finish().bits


def test_a_guest_that_dies_leaves_no_trace(cluster):
    plan = plan_for(cluster)
    bodies = member_that_outlives_a_guest, dying_guest, lone_member
    (bits, contributors), guest, expected = results_of([cluster.spawn(n, plan) for n in bodies])
    assert guest is None and bits == expected and len(contributors) == 1


def member_with_a_short_log(plan):
    _sponsor._LOG_ROUNDS, _sponsor._LOG_BYTES = 2, 0
    peer = Peer(0, "a", plan)
    after(Feed, "append", lambda _, names: "log 1 is full" in names and peer.tell("ahead"))
    peer.join()
    peer.train_to(INVITED_AT)
    peer.tell("invited")
    peer.hear("has base")
    return peer.finish()


def joiner_that_is_never_level(plan):
    look = Subscription.look
    Subscription.look = lambda *given: look(*given)._replace(is_level=False)
    return joiner(0, "c", plan)


def test_a_joiner_that_falls_too_far_behind_asks_to_come_in_anyway(cluster):
    plan = plan_for(cluster)
    bodies = member_with_a_short_log, joiner_that_is_never_level
    sponsor, newcomer = results_of([cluster.spawn(body, plan) for body in bodies])
    assert sponsor.bits == newcomer.bits and "mean 3" not in sponsor.appended
    assert set(newcomer.diverged) == {"outer weights", "outer momentum"}
    assert newcomer.inner_steps == INVITED_AT
    [warning] = newcomer.warnings
    assert "more slowly than the run makes rounds" in warning


def evicted_member(name, plan):
    peer = Peer(0, name, plan)
    peer.join(min_peers=2)
    peer.train_to(INVITED_AT)
    if name == "c":
        peer.trainer.communicator.abort()
    peer.train_to(INVITED_AT + 3)
    if name == "c":
        peer.set_the_end()
    else:
        peer.await_request()
    return peer.finish()


@pytest.mark.parametrize("method", ["diloco", "overlap"])
def test_a_peer_that_was_evicted_comes_back_in_the_background(cluster, method):
    plan = plan_for(cluster, method)
    sponsor, evicted = results_of([cluster.spawn(evicted_member, name, plan) for name in "ac"])
    assert sponsor.bits == evicted.bits and "outer weights" in sponsor.appended
    assert max(sponsor.sync_bytes[1:]) < LAYER_BYTES / 20


def waiting_member(plan):
    peer = Peer(0, "a", plan)
    peer.join()
    peer.tell("invited")
    peer.hear("refused")
    assert not peer.someone_waits()
    peer.set_the_end()
    return peer.finish()


def hopeless_joiner(plan):
    peer = Peer(0, "c", plan)
    peer.hear("invited")
    other = make_model("c", width=WIDTH + 1)
    inner = torch.optim.AdamW(other.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.999)
    with pytest.raises(ferrule.InvalidArgument, match=r'this peer has "0.weight" as \(769, 8\)'):
        wrap("diloco", other, inner, plan.master, scheduler=scheduler)
    assert peer.seen.fetched_bytes < LAYER_BYTES / 20

    Replay.advance = lambda *_: False
    with pytest.raises(ferrule.Timeout, match="not caught up with the run within 0.3 s"):
        peer.join(join_timeout=0.3)

    once = threading.Lock()
    Replay.advance = lambda *_: once.acquire(blocking=False) and _thread.interrupt_main()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        peer.join()
    eventually(lambda: "ferrule-follower" not in [each.name for each in threading.enumerate()])
    peer.tell("refused")


def test_following_ends_with_another_model_a_timeout_or_ctrl_c(cluster):
    plan = plan_for(cluster)
    results_of([cluster.spawn(waiting_member, plan), cluster.spawn(hopeless_joiner, plan)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kept", [0, 30, 1001])
def test_a_mean_keeps_its_bits_in_the_log(dtype, kept):
    values = torch.zeros(1001, dtype=dtype)
    values[:kept] = draw(0, kept)
    values[: min(kept, 2)] = torch.tensor([-0.0, torch.nan])[:kept]
    encoded = encode(Arrival(Fragment(7, 1008), values, [True, False, True]))
    arrival = decode(encoded, dtype)
    assert (arrival.fragment, arrival.moved) == ((7, 1008), [True, False, True])
    assert arrival.values.numpy().tobytes() == values.numpy().tobytes()
    assert len(encoded) < kept * dtype.itemsize + 200
