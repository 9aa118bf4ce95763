// A peer, or a master, runs short of memory or descriptors at the n-th step of its life, for n
// from 1 on. Every call must end with a value, and leave neither a wrong byte nor anything behind.
// EVERY_STEP=1 tries each n, where the tests otherwise take some.
#include <algorithm>
#include <optional>

#include "tests/exhaustion/faults.h"
#include "tests/support/cluster.h"

namespace ferrule::test {
namespace {

enum { finished, founded };

std::size_t next_step(std::size_t step, std::size_t stride) {
  return step + (std::getenv("EVERY_STEP") != nullptr ? 1 : stride * (sanitized ? 3 : 1));
}

/// The calls of one life. All that it needs is made beforehand, so only the library allocates.
class Script {
 public:
  Script()
      : state_(SharedState::create({{"small", borrow_mut(small_)}, {"large", borrow_mut(large_)}})
                   .value()) {}

  /// Up to the first failure.
  void play(Communicator& comm) {
    const int other = 1 - comm.rank();
    std::fill(large_.begin(), large_.end(), comm.rank() + 7);
    std::fill(inbox_.begin(), inbox_.end(), -1);
    std::fill(outbox_.begin(), outbox_.end(), comm.rank());
    if (!passes(comm.sync(state_)) || comm.size() == 1) return;
    right_ = right_ && all_are(large_, 7);

    std::fill(small_.begin(), small_.end(), 1);
    std::fill(large_.begin(), large_.end(), 1);
    Pending calls[] = {
        comm.all_reduce(borrow_mut(small_), Op::sum), comm.all_reduce(borrow_mut(large_), Op::sum),
        comm.send({borrow(outbox_), other}), comm.receive({borrow_mut(inbox_), other})};
    for (int index = 0; index < 4; ++index) {
      const bool passed = passes(std::move(calls[index]).wait());
      if (index < 2) right_ = right_ && all_are(index == 0 ? small_ : large_, passed ? 2 : 1);
      if (index == 3 && passed) right_ = right_ && all_are(inbox_, other);
    }
    if (!failure && passes(comm.split(comm.rank(), 0))) passes(comm.barrier().wait());
  }

  template <class T>
  bool passes(Result<T>&& result) {
    if (!result && !failure) failure = std::move(result.error());
    return result.has_value();
  }

  /// Every result was right, and every call that failed left its input as it was.
  [[nodiscard]] bool right() const { return right_; }

  std::optional<Error> failure;

 private:
  static bool all_are(const std::vector<int>& values, int value) {
    return std::count(values.begin(), values.end(), value) == std::ssize(values);
  }

  std::vector<int> small_ = std::vector<int>(5);
  std::vector<int> large_ = std::vector<int>(330'000);
  std::vector<int> outbox_ = std::vector<int>(80'000);
  std::vector<int> inbox_ = std::vector<int>(80'000);
  SharedState state_;
  bool right_ = true;
};

struct Case {
  const char* name;
  Shortage shortage;
  std::size_t stride;
  void (*adjust)(JoinOptions&);
};

void plain(JoinOptions&) {}
void shared(JoinOptions& options) {
  options.transport = Transport::automatic;
  options.engine = Engine::epoll;
}
void wide(JoinOptions& options) {
  options.reactors = options.streams = 2;
  options.secret = with_secret.secret;
}
void zero_copy(JoinOptions& options) { options.zero_copy = ZeroCopy::always; }

struct Exhaustion : testing::TestWithParam<Case> {};

TEST_P(Exhaustion, OfAPeerIsAnErrorValueAndCostsNobodyElse) {
  const Case& param = GetParam();
  Cluster cluster(param.adjust == &wide ? with_secret : MasterOptions{});
  cluster.options.connect_timeout = 500ms;
  param.adjust(cluster.options);
  cluster.spawn_group(1, [&](Communicator& comm) {
    cluster.flags[founded] = 1;
    while (cluster.flags[finished] == 0) {
      eventually([&] {
        comm.barrier(retry).wait().value();
        return comm.admit_peers().value() > 0 || cluster.flags[finished] == 1;
      });
      if (comm.size() == 1) continue;
      Script script;
      script.play(comm);
      EXPECT_TRUE(script.right());
      EXPECT_TRUE(!script.failure || script.failure->code != ErrorCode::outcome_unknown)
          << script.failure->message;
      // Whatever became of the other, it leaves now.
      while (comm.size() > 1) std::ignore = comm.barrier(retry).wait();
    }
  });
  cluster.await_flag(founded);
  cluster.options.peer_timeout = 1s;
  cluster.spawn([&] {
    const JoinOptions options = cluster.options_for(1);
    const Resources before = Resources::now();
    std::size_t failures = 0;
    for (std::size_t step = 1; !HasFailure(); step = next_step(step, param.stride)) {
      SCOPED_TRACE(step);
      Script script;
      begin_shortage(param.shortage, step);
      {
        auto comm = Communicator::join(options);
        if (comm) {
          script.play(*comm);
          if (step % 2 == 0) comm->abort();
        } else {
          script.failure = std::move(comm.error());
        }
      }
      const bool reached = end_shortage();
      EXPECT_TRUE(script.right());
      eventually([&] { return Resources::now() == before; });
      failures += script.failure.has_value();
      if (reached) continue;
      EXPECT_FALSE(script.failure) << script.failure->message;
      break;
    }
    EXPECT_GT(failures, 0U);
    cluster.flags[finished] = 1;
  });
}

INSTANTIATE_TEST_SUITE_P(
    , Exhaustion,
    testing::Values(Case{"one_allocation", Shortage::one_allocation, 3, plain},
                    Case{"one_allocation_wide", Shortage::one_allocation, 101, wide},
                    Case{"all_allocations_shared", Shortage::all_allocations, 5, shared},
                    Case{"all_allocations_zero_copy", Shortage::all_allocations, 5, zero_copy},
                    Case{"all_allocations_wide", Shortage::all_allocations, 103, wide},
                    Case{"one_system_call", Shortage::one_system_call, 3, plain},
                    Case{"one_system_call_shared", Shortage::one_system_call, 3, shared},
                    Case{"all_descriptors", Shortage::all_descriptors, 3, plain}),
    [](const auto& entry) { return entry.param.name; });

// Heartbeats and telemetry allocate beside the calls, so it looks at most of them and not at all.
TEST(SmallCalls, AllocateNothingOnceTheyAreRepeated) {
  for (const Transport transport : {Transport::tcp, Transport::automatic}) {
    Cluster cluster;
    cluster.options.transport = transport;
    cluster.spawn_group(2, [](Communicator& comm) {
      constexpr int calls = 400;
      int calls_without = 0;
      std::array<float, 8> values{};
      begin_shortage(Shortage::one_allocation, SIZE_MAX);
      for (int call = 0; call < calls; ++call) {
        const std::size_t before = steps_taken();
        comm.all_reduce(borrow_mut(values), Op::sum).wait().value();
        if (steps_taken() == before) ++calls_without;
      }
      end_shortage();
      EXPECT_GT(steps_taken(), 0U);
      EXPECT_GT(calls_without, calls / 4);
    });
  }
}

TEST(MasterExhaustion, IsARestartThatCostsNobodyItsPlace) {
  enum { step_wanted = 2, step_set, reached };
  Cluster cluster;
  cluster.kill_master();
  cluster.spawn([&] {
    std::optional<Master> master;
    for (std::size_t step = 1; !master; ++step) {
      const MasterOptions options{.listen = cluster.options.master};
      begin_shortage(Shortage::all_allocations, step);
      auto started = Master::start(options);
      end_shortage();
      if (started) master = std::move(*started);
      EXPECT_TRUE(master || fails(started, ErrorCode::system));
    }
    for (int step = 0; step >= 0; cluster.flags[step_set] = step) {
      eventually([&] { return cluster.flags[step_wanted] != step; });
      cluster.flags[reached] = step == 0 || end_shortage();
      step = cluster.flags[step_wanted];
      if (step > 0) begin_shortage(Shortage::one_allocation, step);
    }
    cluster.await_flag(finished, 2);
  });
  cluster.spawn_group(2, [&](Communicator& comm) {
    for (int step = 1, go_on = 1; go_on != 0; step = static_cast<int>(next_step(step, 3))) {
      if (comm.rank() == 0) {
        cluster.flags[step_wanted] = step;
        cluster.await_flag(step_set, step);
        go_on = cluster.flags[reached];
      }
      // A mismatch takes the master through a whole verdict.
      int values[2] = {};
      EXPECT_TRUE(fails(comm.all_reduce(borrow_mut(values, 1 + comm.rank()), Op::sum).wait(),
                        ErrorCode::mismatch));
      comm.broadcast(borrow_mut(&go_on, 1), 0).wait().value();
      EXPECT_TRUE(go_on != 0 || step > 10);
    }
    cluster.flags[step_wanted] = -1;
    expect_working(comm);
    EXPECT_EQ(comm.size(), 2);
    comm.close();
    ++cluster.flags[finished];
  });
}

}  // namespace
}  // namespace ferrule::test
