#include "engine/stream/path_meter.h"
#include "tests/support/middlebox.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

constexpr Spec many_slices{.count = 4 << 20};

void expect_undisturbed(Communicator& comm, const Spec& spec = many_slices) {
  Trial trial(spec, comm);
  const Report report = trial.submit(comm).wait().value();
  EXPECT_EQ(std::pair(report.epoch, report.attempts), std::pair(std::uint64_t{1}, 1U));
  EXPECT_TRUE(trial.has_result());
}

std::uint64_t group_total(Communicator& comm, std::uint64_t own) {
  comm.all_reduce(borrow_mut(&own, 1), Op::sum).wait().value();
  return own;
}

std::uint64_t sent_on(const Communicator& comm, Path path) {
  std::uint64_t bytes = 0;
  for (const Flow& flow : comm.flows())
    bytes += flow.path == path ? flow.samples.back().bytes_sent : 0;
  return bytes;
}

TEST(Bundle, CarriesEveryCollectiveAndMessagesInOrder) {
  for (const Engine engine : {Engine::io_uring, Engine::epoll}) {
    Cluster cluster(engine == Engine::epoll ? with_secret : MasterOptions());
    cluster.options.engine = engine;
    cluster.options.streams = 5;
    cluster.options.checksums = true;
    cluster.options.reactors = 2;
    cluster.spawn_group(3, [](Communicator& comm) {
      for (const Collective collective : all_collectives) {
        for (const std::size_t count : {3, 5'000, 600'001})
          expect_undisturbed(comm, {collective, count});
      }
      std::vector<std::vector<int>> messages;
      std::vector<Pending> calls;
      for (int index = 0; index < 20 && comm.rank() < 2; ++index) {
        auto& message =
            messages.emplace_back(index % 2 == 0 ? 50'000 : 9, comm.rank() == 0 ? index : -1);
        calls.push_back(comm.rank() == 0 ? comm.send({borrow(message), 1})
                                         : comm.receive({borrow_mut(message), 0}));
      }
      for (int index = 0; index < std::ssize(calls); ++index) {
        EXPECT_TRUE(succeeds(std::move(calls[index]).wait()));
        EXPECT_EQ(messages[index], std::vector(messages[index].size(), index));
      }
      EXPECT_EQ(group_total(comm, comm.statistics().corrupt_frames), 0U);
    });
  }
}

TEST(Bundle, AStreamThatFailsCostsNoAttempt) {
  for (const Middlebox::Fault fault : {Middlebox::Fault::reset, Middlebox::Fault::stall_one}) {
    Cluster cluster;
    cluster.options.streams = 4;
    const Middlebox middlebox(cluster, 1, {fault, 5 << 20});
    cluster.spawn_group(2, [&](Communicator& comm) {
      expect_undisturbed(comm);
      EXPECT_EQ(cluster.flags[0], 1);
      EXPECT_GT(group_total(comm, comm.statistics().resent_frames), 0U);
    });
  }
}

TEST(Bundle, CorruptionAnywhereIsCaughtAndSentAgain) {
  // After the hello: each field of the first envelope and of its frame, and then a slice.
  for (const std::size_t at : {32, 35, 36, 40, 48, 56, 60, 63, 67, 68, 69, 72, 1 << 20}) {
    SCOPED_TRACE(at);
    Cluster cluster;
    cluster.options.checksums = true;
    const Middlebox middlebox(cluster, 1, {Middlebox::Fault::flip, at});
    cluster.spawn_group(2, [&](Communicator& comm) {
      expect_undisturbed(comm, {.count = 1 << 20});
      // On a stream that carried nothing of the call, the fault shows only later.
      eventually([&] {
        const Statistics statistics = comm.statistics();
        return group_total(comm, statistics.corrupt_frames + statistics.resent_frames) > 0;
      });
    });
  }
}

TEST(Bundle, ACorruptHelloJoinsNoLink) {
  // One bit turns rank 0 into rank 1, whose frames would have right checksums all the same.
  // The offsets are those of each field.
  for (const std::size_t at : {0, 2, 3, 4, 8, 16, 24, 28}) {
    SCOPED_TRACE(at);
    Cluster cluster;
    cluster.options.checksums = true;
    cluster.options.reactors = 2;
    const Middlebox middlebox(
        cluster, 2, {.fault = Middlebox::Fault::flip, .after_bytes = at, .flipped_bits = 1});
    cluster.spawn_group(3, [&](Communicator& comm) {
      expect_undisturbed(comm, {Collective::all_to_all, 1 << 20});
      EXPECT_EQ(group_total(comm, comm.statistics().corrupt_frames), 1U);
    });
  }
}

TEST(Bundle, ACorruptKnockIsRepeated) {
  Cluster cluster;
  cluster.options.checksums = true;
  cluster.flags[0] = 1;  // Spares the knocks of the founding.
  const Middlebox middlebox(cluster, 0, {Middlebox::Fault::flip, 28});
  cluster.spawn_group(8, [&](Communicator& comm) {
    // Ranks 0 and 3 have no link yet, and rank 0 has no reason of its own to dial.
    int value = comm.rank();
    if (comm.rank() == 3) {
      cluster.flags[0] = 0;
      EXPECT_TRUE(succeeds(comm.send({borrow(&value, 1), 0}).wait()));
    } else if (comm.rank() == 0) {
      EXPECT_TRUE(succeeds(comm.receive({borrow_mut(&value, 1), any_rank}).wait()));
      EXPECT_EQ(value, 3);
    }
    expect_undisturbed(comm, {.count = 1});
    EXPECT_EQ(group_total(comm, comm.statistics().corrupt_frames), 1U);
  });
}

TEST(Bundle, APathThatNeverCarriesASliceEndsInAnEviction) {
  Cluster cluster;
  cluster.options.checksums = true;
  const Middlebox middlebox(cluster, 2, {Middlebox::Fault::flip, 1 << 20, true});
  cluster.spawn_group(3, [](Communicator& comm) {
    const int rank = comm.rank();
    Trial trial(many_slices, comm);
    const auto outcome = trial.submit(comm, retry).wait();
    EXPECT_TRUE(rank == 2 ? fails(outcome, ErrorCode::outcome_unknown, {"evicted"})
                          : succeeds(outcome));
    EXPECT_TRUE(rank == 2 ? trial.has_input() : trial.has_result(2));
  });
}

TEST(Bundle, FailsOverAndReturns) {
  for (const Middlebox::Fault fault : {Middlebox::Fault::stall, Middlebox::Fault::reset}) {
    Cluster cluster(with_secret);
    cluster.options.backup = "127.0.0.2";
    const Middlebox middlebox(cluster, 1, {fault, 5 << 20});
    cluster.spawn_group(2, [](Communicator& comm) {
      expect_undisturbed(comm);
      EXPECT_GT(group_total(comm, comm.statistics().failovers), 0U);
      eventually([&] {
        const std::uint64_t before = sent_on(comm, Path::backup);
        expect_undisturbed(comm, {.count = 1 << 20});
        return group_total(comm, sent_on(comm, Path::backup) > before + (1 << 20)) == 0;
      });
    });
  }
}

TEST(Bundle, StartsOnTheBackupIfThePrimaryIsDown) {
  Cluster cluster;
  cluster.options.backup = "127.0.0.2";
  const Descriptor nobody_listens = reserve_port("127.0.0.1");
  cluster.options.advertise = local_address(nobody_listens).text();
  cluster.spawn_group(3, [](Communicator& comm) {
    expect_undisturbed(comm);
    EXPECT_EQ(sent_on(comm, Path::primary), 0U);
  });
}

TEST(Bundle, SurvivorsOfADeathGoOn) {
  Cluster cluster(with_secret);
  cluster.options.streams = 4;
  const Middlebox middlebox(cluster, 2, {Middlebox::Fault::stall, 3 << 20, true});
  const auto peers = cluster.spawn_group(3, [](Communicator& comm) {
    Trial trial(many_slices, comm);
    EXPECT_EQ(trial.submit(comm, retry).wait().value().peers(), 2U);
    EXPECT_TRUE(trial.has_result(2));
  });
  cluster.await_flag(0);
  cluster.kill(peers[2]);
}

TEST(Bundle, OneSlowStreamOfSixteenGetsNoMoreThanItCanCarry) {
  constexpr int rate = 2 << 20;
  Cluster cluster;
  cluster.options.streams = 16;
  const Middlebox middlebox(cluster, 1, {.bytes_per_second = rate, .slow_connection = 5});
  cluster.spawn_group(2, [&](Communicator& comm) {
    constexpr Spec spec{.collective = Collective::broadcast, .count = 32 << 20};
    expect_undisturbed(comm, spec);
    if (comm.rank() != 0) return;
    // The time that 80% of their summed capacity allows, against what each needs for its share.
    const double allowed = 4.0 * spec.count / (0.8 * 15.1 * rate);
    std::vector<double> loads;
    for (const Flow& flow : comm.flows())
      loads.push_back(static_cast<double>(flow.samples.back().bytes_sent));
    std::sort(loads.begin(), loads.end());
    ASSERT_GE(loads.size(), 16U);
    EXPECT_LE(loads.back() / rate, allowed);
    EXPECT_LE(cluster.flags[0] / (0.1 * rate), allowed);
  });
}

TEST(Relay, TwoMembersThatCannotConnectGoThroughAThird) {
  Cluster cluster(with_secret);
  const Middlebox middlebox(cluster, 3, {Middlebox::Fault::refuse_first});
  cluster.spawn_group(4, [](Communicator& comm) {
    for (const Collective collective : all_collectives)
      expect_undisturbed(comm, {collective, 300'001});
  });
}

TEST(PathMeter, DoublesTheStreamsForAsLongAsThatHelps) {
  const auto streams_for = [](Duration round_trip, double stream_rate, double path_rate) {
    PathMeter meter(round_trip);
    for (int tick = 0; tick < 200; ++tick) {
      const double rate = std::min(static_cast<double>(meter.streams()) * stream_rate, path_rate);
      meter.observe(static_cast<std::size_t>(rate / 10), 100ms, true);
    }
    return meter.streams();
  };
  EXPECT_EQ(streams_for(100us, 1e6, 1e9), 1U);
  EXPECT_EQ(streams_for(50ms, 80e6, 250e6), 18U);
  EXPECT_EQ(streams_for(50ms, 10e6, 250e6), 72U);
  EXPECT_EQ(streams_for(50ms, 1e6, 1e9), max_streams);
}

TEST(PathMeter, SpreadsALoadWiderOnlyWhereStreamsAreTheLimit) {
  const auto streams_for = [](std::size_t load_bytes, double stream_rate, double path_rate) {
    PathMeter meter(50ms);
    for (int tick = 0; tick < 200; ++tick) {
      const double capacity = static_cast<double>(meter.streams_for(load_bytes)) * stream_rate;
      meter.observe(static_cast<std::size_t>(std::min(capacity, path_rate) / 10), 100ms,
                    capacity < path_rate);
    }
    return meter.streams_for(load_bytes);
  };
  EXPECT_EQ(streams_for(6 << 20, 80e6, 25e6), 2U);
  EXPECT_EQ(streams_for(24 << 20, 80e6, 250e6), 8U);
  EXPECT_EQ(streams_for(6 << 20, 4e6, 25e6), 8U);
}

}  // namespace
}  // namespace ferrule::test
