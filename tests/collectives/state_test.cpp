// Shared state between real processes. The simulator covers the election's many cases.
#include <sys/uio.h>

#include <csignal>
#include <numeric>
#include <stdexcept>
#include <thread>

#include "collectives/state/election.h"
#include "tests/support/middlebox.h"

namespace ferrule::test {
namespace {

constexpr std::size_t words_per_chunk = 1 << 18;

/// Weights that are a function of `version`, a small tensor, and one that may differ.
struct Model {
  explicit Model(std::uint32_t version, std::uint64_t revision = 0, std::size_t chunks = 3)
      : weights(chunks * words_per_chunk),
        bias(5, version),
        own(7, version),
        state(SharedState::create({{"weights", borrow_mut(weights)},
                                   {"bias", borrow_mut(bias)},
                                   {"own", borrow_mut(own), true}},
                                  revision)
                  .value()) {
    std::iota(weights.begin(), weights.end(), version << 26);
  }

  [[nodiscard]] bool is(std::uint32_t version) const {
    const Model other(version, 0, weights.size() / words_per_chunk);
    return weights == other.weights && bias == other.bias;
  }

  std::vector<std::uint32_t> weights;
  std::vector<std::uint32_t> bias;
  std::vector<std::uint32_t> own;
  SharedState state;
};

void sync_once(Communicator& comm, Model model) { comm.sync(model.state).value(); }

/// Starts a peer that is admitted by `admit_all`, with the others of that batch.
pid_t spawn_joiner(Cluster& cluster, int index, int after_flag,
                   const std::function<void(Communicator&)>& body) {
  return cluster.spawn([&] {
    cluster.await_flag(after_flag);
    Communicator comm = Communicator::join(cluster.options_for(index)).value();
    body(comm);
  });
}

enum SyncFlag { sync_stalled, sync_founded, sync_ended };

void admit_all(Cluster& cluster, Communicator& comm, std::size_t joiners) {
  cluster.flags[sync_founded] = 1;
  while (comm.count_waiting().wait().value().waiting < joiners) std::this_thread::yield();
  EXPECT_EQ(comm.admit_peers().value(), joiners);
}

TEST(Sync, OneFlippedBitMovesOneChunkAndIsNamed) {
  Cluster cluster;
  cluster.spawn_group(3, [](Communicator& comm) {
    Model model(1, 4);
    model.own[0] = comm.rank();
    const SyncReport first = comm.sync(model.state).value();
    EXPECT_EQ(first.bytes_sent + first.bytes_received, 0U);
    EXPECT_EQ(first.members->size(), 3U);

    const bool flipped = comm.rank() == 0;
    model.weights[words_per_chunk + 5] ^= flipped ? 1 : 0;
    const SyncReport second = comm.sync(model.state).value();
    EXPECT_TRUE(model.is(1));
    EXPECT_EQ(model.own[0], static_cast<std::uint32_t>(comm.rank()));
    EXPECT_EQ(second.bytes_received, flipped ? 1U << 20 : 0);
    EXPECT_EQ(second.diverged, std::vector<std::string>(flipped, "weights"));
    EXPECT_EQ(second.hash, first.hash);
    EXPECT_FALSE(second.lost_revision);
  });
}

TEST(Sync, JoinersNeverWinHoweverManyOrNew) {
  Cluster cluster;
  cluster.spawn_group(1, [&](Communicator& comm) {
    sync_once(comm, Model(1, 5));
    admit_all(cluster, comm, 3);
    // The standing belongs to the member, also if it describes its memory anew.
    Model model(1, 6);
    EXPECT_TRUE(comm.sync(model.state).value().diverged.empty());
    EXPECT_TRUE(model.is(1));
  });
  for (int index = 1; index < 4; ++index) {
    spawn_joiner(cluster, index, sync_founded, [](Communicator& comm) {
      Model model(2, 900);
      const SyncReport report = comm.sync(model.state).value();
      EXPECT_TRUE(model.is(1));
      EXPECT_EQ(model.own[6], 1U);
      EXPECT_EQ(model.state.revision(), 6U);
      EXPECT_EQ(report.diverged, (std::vector<std::string>{"bias", "own", "weights"}));
      EXPECT_FALSE(report.lost_revision);
    });
  }
}

TEST(Sync, Strategies) {
  Cluster cluster;
  cluster.spawn_group(3, [](Communicator& comm) {
    using enum SyncStrategy;
    const bool last = comm.rank() == 2;
    Model model(last ? 2 : 1, last ? 0 : 9);
    comm.sync(model.state, {last ? send_only : popular}).value();
    EXPECT_TRUE(model.is(2));

    Model next(last ? 3 : 4, last ? 1 : 9);
    comm.sync(next.state, {last ? popular : receive_only}).value();
    EXPECT_TRUE(next.is(3));

    Model outvoted(last ? 5 : 6, 2);
    EXPECT_TRUE(fails(comm.sync(outvoted.state, {last ? send_only : popular}), ErrorCode::mismatch,
                      {"rank 2 (peer-2) is send-only"}));
    EXPECT_TRUE(outvoted.is(last ? 5 : 6));
    EXPECT_TRUE(fails(comm.sync(outvoted.state, {receive_only}), ErrorCode::no_state));
    expect_working(comm);
  });
}

TEST(Sync, AWrongTensorIsNamedOnEveryMemberAndNothingIsOverwritten) {
  Cluster cluster;
  cluster.spawn_group(3, [](Communicator& comm) {
    const std::vector<int> original(8, comm.rank());
    std::vector<int> memory = original;
    const std::pair<Tensor, std::string> cases[] = {
        {{"b", borrow_mut(&memory[4], 3)}, "\"b\" is 3 x int32 on rank 1 (peer-1), and 4 x int32"},
        {{"b", {&memory[4], 4, DataType::float32}}, "\"b\" is 4 x float32 on rank 1"},
        {{"b", borrow_mut(&memory[4], 4), true}, "\"b\" is 4 x int32 that may differ"},
        {{"B", borrow_mut(&memory[4], 4)}, "rank 1 (peer-1) has a tensor \"B\", and rank 0"},
        {{"c", borrow_mut(&memory[4], 4)}, "rank 0 (peer-0) has a tensor \"b\", and rank 1"}};
    for (const auto& [wrong, cause] : cases) {
      const Tensor second = comm.rank() == 1 ? wrong : Tensor{"b", borrow_mut(&memory[4], 4)};
      auto state = SharedState::create({second, {"a", borrow_mut(&memory[0], 4)}}).value();
      EXPECT_TRUE(fails(comm.sync(state), ErrorCode::mismatch, {cause}));
      EXPECT_EQ(memory, original);
    }
  });
}

TEST(Sync, AJoinerWithAWrongShapeLeavesAndTheMembersGoOn) {
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    Model model(1);
    comm.sync(model.state).value();
    admit_all(cluster, comm, 1);
    EXPECT_EQ(comm.sync(model.state).value().members->size(), 2U);
    expect_working(comm);
  });
  spawn_joiner(cluster, 2, sync_founded, [](Communicator& comm) {
    Model model(2, 0, 4);
    EXPECT_TRUE(fails(comm.sync(model.state), ErrorCode::mismatch, {"\"weights\"", "has left"}));
    EXPECT_TRUE(model.is(2));
    EXPECT_TRUE(model.state.valid());
  });
}

TEST(Sync, BadInputIsRefused) {
  std::vector<float> memory(10);
  const BorrowMut front = borrow_mut(memory.data(), 6);
  const auto refused = [](std::vector<Tensor> tensors, std::string_view cause) {
    return fails(SharedState::create(std::move(tensors)), ErrorCode::invalid_argument, {cause});
  };
  EXPECT_TRUE(refused({{"a", front}, {"a", {}}}, "two tensors are named \"a\""));
  EXPECT_TRUE(refused({{"a", front}, {"b", borrow_mut(&memory[5], 5)}}, "\"a\" and \"b\" share"));
  EXPECT_TRUE(refused({{"a\nb", front}}, "control character"));
  EXPECT_TRUE(refused({{"", front}}, "1 to 1024 bytes"));
  EXPECT_TRUE(refused({{"a", {nullptr, 3}}}, "tensor \"a\" is a null pointer"));

  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    auto state = SharedState::create({{"a", front}}).value();
    {
      const Pending lent = comm.all_reduce(borrow_mut(&memory[comm.rank() * 9], 1), Op::sum);
      EXPECT_TRUE(fails(comm.sync(state),
                        comm.rank() == 0 ? ErrorCode::invalid_argument : ErrorCode::mismatch));
    }
    const auto outcome =
        comm.rank() == 0 ? comm.sync(state).error() : comm.barrier().wait().error();
    EXPECT_TRUE(fails(Result<void>(outcome), ErrorCode::mismatch, {"sync", "barrier"}));

    // Its messages are not the user's.
    int word = 0;
    Pending waiting = comm.receive({borrow_mut(&word, 1)});
    memory[0] = static_cast<float>(comm.rank());
    comm.sync(state).value();
    const int sent = 7;
    comm.send({borrow(&sent, 1), 1 - comm.rank()}).wait().value();
    std::move(waiting).wait().value();
    EXPECT_EQ(word, sent);
  });
}

TEST(Sync, EightJoinersShareTheLoadAndOutliveADonor) {
  Cluster cluster;
  // Rank 1 is the second donor of the first joiner. The middlebox passes on a part of its data.
  const Middlebox middlebox(cluster, 2, {Middlebox::Fault::stall, 1 << 20, false, sync_stalled});
  const auto check = [&](Communicator& comm, Model& model) {
    const SyncReport report = comm.sync(model.state).value();
    EXPECT_TRUE(model.is(1));
    EXPECT_EQ(report.members->size(), 9U);
    cluster.flags[sync_ended] += report.bytes_sent >= model.weights.size();
    comm.barrier().wait().value();
    EXPECT_GE(cluster.flags[sync_ended], 4);
  };
  const auto members = cluster.spawn_group(2, [&](Communicator& comm) {
    Model model(1, 1, 4);
    comm.sync(model.state).value();
    admit_all(cluster, comm, 8);
    check(comm, model);
  });
  for (int index = 2; index < 10; ++index) {
    spawn_joiner(cluster, index, sync_founded, [&](Communicator& comm) {
      Model model(2, 0, 4);
      check(comm, model);
    });
  }
  cluster.await_flag(sync_stalled);
  cluster.kill(members[0]);
}

/// Peer `i` is in the site that letter `i` names.
void put_in_sites(Cluster& cluster, const std::string& sites) {
  cluster.adjust = [sites, earlier = cluster.adjust](int index, JoinOptions& options) {
    if (earlier) earlier(index, options);
    options.site = sites.at(index);
  };
}

/// Collective. The bytes that the members of that site sent in a sync.
std::uint64_t sent_by(Communicator& comm, const SyncReport& report, std::string_view site) {
  std::uint64_t sum = (*comm.members())[comm.rank()].site == site ? report.bytes_sent : 0;
  comm.all_reduce(borrow_mut(&sum, 1), Op::sum).wait().value();
  return sum;
}

/// What differs between two versions of a `Model` of three chunks.
constexpr std::uint64_t model_bytes = (3 * words_per_chunk + 5) * sizeof(std::uint32_t);

TEST(Sync, AReceiverTakesTheStateFromItsOwnSite) {
  Cluster cluster;
  put_in_sites(cluster, "aaabbbb");
  cluster.spawn_group(7, [](Communicator& comm) {
    sync_once(comm, Model(1));
    // Three idle donors are in the other site, and the receivers wait for the one in theirs.
    const bool behind = comm.rank() > 3;
    Model model(behind ? 1 : 2, behind ? 1 : 2);
    const SyncReport report = comm.sync(model.state).value();
    EXPECT_TRUE(model.is(2));
    EXPECT_EQ(sent_by(comm, report, "a"), 0U);
    EXPECT_EQ(sent_by(comm, report, "b"), 3 * model_bytes);
  });
}

TEST(Sync, TheStateCrossesOnceToEachSiteThatLacksIt) {
  Cluster cluster;
  put_in_sites(cluster, "aabcbcbb");
  cluster.spawn_group(8, [](Communicator& comm) {
    sync_once(comm, Model(1));
    const bool behind = comm.rank() > 1;
    Model model(behind ? 1 : 2, behind ? 1 : 2);
    const SyncReport report = comm.sync(model.state).value();
    EXPECT_TRUE(model.is(2));
    EXPECT_EQ(sent_by(comm, report, "a"), 2 * model_bytes);
    EXPECT_EQ(sent_by(comm, report, "b"), 3 * model_bytes);
    EXPECT_EQ(sent_by(comm, report, "c"), model_bytes);
  });
}

TEST(Sync, AReceiveOnlyPeerPassesNothingOn) {
  Cluster cluster;
  put_in_sites(cluster, "abbbcc");
  cluster.spawn_group(6, [](Communicator& comm) {
    using enum SyncStrategy;
    sync_once(comm, Model(1));
    // Of site b only its last peer may send, and of site c nobody.
    const int rank = comm.rank();
    const SyncStrategy strategy = rank == 0 ? send_only : rank == 3 ? popular : receive_only;
    Model model(rank == 0 ? 2 : 1, rank == 0 ? 2 : 1);
    const SyncReport report = comm.sync(model.state, {strategy}).value();
    EXPECT_TRUE(model.is(2));
    EXPECT_TRUE(strategy != receive_only || report.bytes_sent == 0);
    EXPECT_GE(sent_by(comm, report, "b"), 2 * model_bytes);
    EXPECT_LE(sent_by(comm, report, "a"), 3 * model_bytes);
  });
}

TEST(Sync, ASiteOutlivesThePeerThatPassesTheStateOn) {
  Cluster cluster;
  // Rank 1 fetches the state for its site, and dies with a part of it passed on to rank 2.
  const Middlebox middlebox(cluster, 2,
                            {Middlebox::Fault::stall_one, 2 << 20, false, sync_stalled});
  put_in_sites(cluster, "abbb");
  const auto members = cluster.spawn_group(4, [](Communicator& comm) {
    sync_once(comm, Model(1));
    Model model(comm.rank() == 0 ? 2 : 1, comm.rank() == 0 ? 2 : 1);
    const SyncReport report = comm.sync(model.state).value();
    EXPECT_TRUE(model.is(2));
    EXPECT_EQ(report.members->size(), 3U);
    const std::uint64_t crossed = sent_by(comm, report, "a");
    EXPECT_GT(crossed, model_bytes);
    EXPECT_LE(crossed, 2 * model_bytes);
    EXPECT_EQ(sent_by(comm, report, "b"), model_bytes);
  });
  cluster.await_flag(sync_stalled);
  cluster.kill(members[1]);
}

/// Rank `i` is in the site that letter `i` names, and no link is relayed.
struct LetteredSites final : SyncNetwork {
  explicit LetteredSites(std::string_view letters) : letters(letters) {}
  [[nodiscard]] std::uint32_t site_of(int rank) const override {
    return static_cast<unsigned char>(letters[rank]);
  }
  [[nodiscard]] bool is_relayed(int /*one*/, int /*other*/) const override { return false; }

  std::string_view letters;
};

TEST(Sync, NearnessNeverRisksTheLastOlderState) {
  const Claim newest{.hash = {2, 2}, .revision = 2, .standing = Standing::synced, .valid = 1};
  const Claim older{.hash = {1, 1}, .revision = 1, .standing = Standing::synced, .valid = 1};
  const Claim joiner{.valid = 1};
  const Claim listener{.strategy = SyncStrategy::receive_only, .valid = 1};
  Claim forwarder = listener;
  forwarder.hash = newest.hash;
  forwarder.passes_on = 1;
  using Receivers = std::vector<std::pair<int, bool>>;
  const auto receivers = [](const std::vector<Claim>& claims, std::string_view sites) {
    Receivers staged_by_rank;
    for (const Download& download : decide(claims, LetteredSites(sites)).downloads) {
      staged_by_rank.emplace_back(download.receiver, download.staged);
    }
    return staged_by_rank;
  };
  // The distant joiner has less to lose than the member beside the donor.
  EXPECT_EQ(receivers({newest, older, joiner}, "aab"), (Receivers{{2, false}}));
  // The member fetches for its site, and holds the download aside although another peer waits.
  EXPECT_EQ(receivers({newest, listener, older}, "abb"), (Receivers{{2, true}}));
  // A donor that cannot win is no second copy.
  EXPECT_EQ(receivers({newest, forwarder, older, older}, "aaaa"), (Receivers{{2, false}}));
}

TEST(Sync, WhenTheOnlyDonorDiesAnOlderRevisionIsStillWhole) {
  // With one other member, it holds the download aside. With two, the second waits.
  for (const int peers : {2, 3}) {
    Cluster cluster;
    const Middlebox middlebox(cluster, 1, {Middlebox::Fault::stall, 3 << 20, false, sync_stalled});
    const auto members = cluster.spawn_group(peers, [&](Communicator& comm) {
      sync_once(comm, Model(1, 7, 6));
      Model model(comm.rank() == 0 ? 2 : 1, comm.rank() == 0 ? 8 : 7, 6);
      const SyncReport report = comm.sync(model.state).value();
      EXPECT_TRUE(model.is(1));
      EXPECT_EQ(report.revision, 7U);
      EXPECT_EQ(report.lost_revision, 8U);
      EXPECT_EQ(report.diverged.empty(), peers == 2 || comm.rank() == 1);
    });
    cluster.await_flag(sync_stalled);
    cluster.kill(members[0]);
  }
}

TEST(Sync, AnUnfinishedDownloadIsNeverElected) {
  Cluster cluster;
  const Middlebox middlebox(cluster, 1, {Middlebox::Fault::stall, 3 << 20, false, sync_stalled});
  const auto members = cluster.spawn_group(2, [&](Communicator& comm) {
    Model model(comm.rank() + 1, 100 - comm.rank(), 6);
    EXPECT_TRUE(fails(comm.sync(model.state), ErrorCode::no_state));
    EXPECT_FALSE(model.state.valid());
    admit_all(cluster, comm, 1);
    comm.sync(model.state).value();
    EXPECT_TRUE(model.is(3));
    EXPECT_TRUE(model.state.valid());
  });
  spawn_joiner(cluster, 2, sync_founded,
               [](Communicator& comm) { sync_once(comm, Model(3, 0, 6)); });
  cluster.await_flag(sync_stalled);
  cluster.kill(members[0]);
}

TEST(Sync, ASlowJoinerGetsInOrHoldsTheMembersUpNoLongerThanTheTimeout) {
  for (const bool patient : {true, false}) {
    Cluster cluster;
    const Middlebox middlebox(cluster, 1,
                              {patient ? Middlebox::Fault::none : Middlebox::Fault::stall, 1 << 20,
                               false, sync_stalled, 10 << 20});
    cluster.spawn_group(1, [&](Communicator& comm) {
      Model model(1);
      comm.sync(model.state).value();
      admit_all(cluster, comm, 1);
      cluster.await_flag(sync_ended);
      const SyncReport report = comm.sync(model.state, {.timeout = patient ? 60s : 2s}).value();
      EXPECT_EQ(report.members->size(), patient ? 2U : 1U);
      EXPECT_GE(report.duration, patient ? 200ms : 2s);
    });
    spawn_joiner(cluster, 1, sync_founded, [&](Communicator& comm) {
      Model model(2);
      cluster.flags[sync_ended] = 1;
      const auto report = comm.sync(model.state);
      EXPECT_TRUE(patient ? succeeds(report) : fails(report, ErrorCode::timeout, {"has left"}));
      EXPECT_EQ(model.state.valid(), patient);
    });
  }
}

/// So many that a peer which expects a download puts off hashing them.
constexpr std::size_t lazily_hashed_chunks = 40;
constexpr std::uint64_t chunk_of_words_bytes = words_per_chunk * sizeof(std::uint32_t);

TEST(Sync, AnUnhashedStateStillMovesOnlyTheChunksThatDiffer) {
  // The first word of a chunk is in its probe, and the last is not.
  const auto first_of = [](std::size_t chunk) { return chunk * words_per_chunk; };
  const auto last_of = [](std::size_t chunk) { return (chunk + 1) * words_per_chunk - 1; };
  std::vector<std::size_t> most;
  for (std::size_t chunk = 1; chunk < lazily_hashed_chunks; ++chunk) {
    most.push_back(chunk % 3 == 0 ? last_of(chunk) : first_of(chunk));
  }
  // Chunk 20 is in the sample, and chunk 1 is not.
  for (const auto& flips : {{}, {last_of(1)}, {last_of(20)}, {first_of(20)}, most}) {
    Cluster cluster;
    cluster.spawn_group(2, [&](Communicator& comm) {
      const bool behind = comm.rank() == 1;
      Model model(1, behind ? 1 : 2, lazily_hashed_chunks);
      for (const std::size_t word : flips) model.weights[word] ^= behind ? 1 : 0;
      const SyncReport report = comm.sync(model.state).value();
      EXPECT_TRUE(model.is(1));
      EXPECT_TRUE(model.state.valid());
      EXPECT_EQ(report.revision, 2U);
      EXPECT_EQ(report.bytes_received, behind ? flips.size() * chunk_of_words_bytes : 0);
      EXPECT_EQ(report.diverged, std::vector<std::string>(behind && !flips.empty(), "weights"));
      EXPECT_EQ(comm.sync(model.state).value().hash, report.hash);
    });
  }
}

TEST(Sync, OnlyPeersThatLookLikeAFavouriteMustHash) {
  const Claim member{
      .sample = 1, .revision = 2, .standing = Standing::synced, .valid = 1, .unhashed = 1};
  const Claim joiner{.sample = 2, .revision = 9, .valid = 1, .unhashed = 1};
  const Claim restored{.sample = 1, .valid = 1, .unhashed = 1};
  const Claim torn{.sample = 1, .unhashed = 1};
  const auto decided = [](const std::vector<Claim>& claims) {
    return decide(claims, LetteredSites("aaaa"));
  };
  const Decision alone = decided({joiner, member, joiner, torn});
  EXPECT_EQ(alone.winner, 1);
  EXPECT_TRUE(alone.downloads.at(0).head_start);
  EXPECT_EQ(decided({member, member, joiner}).must_hash, (std::vector{0, 1}));
  EXPECT_EQ(decided({member, joiner, restored}).must_hash, (std::vector{0, 2}));
}

TEST(Sync, AJoinerKeepsItsStateIfItsDonorDiesBeforeAnythingArrives) {
  Cluster cluster;
  const auto members = cluster.spawn_group(2, [&](Communicator& comm) {
    Model model(comm.rank() + 1, 2 - comm.rank(), lazily_hashed_chunks);
    const auto await_death = [&](std::uint64_t /*done_bytes*/, std::uint64_t /*total_bytes*/) {
      cluster.flags[sync_stalled] = 1;
      cluster.await_flag(sync_ended);
    };
    const SyncReport report = comm.sync(model.state, {.progress = await_death}).value();
    EXPECT_TRUE(model.is(2));
    EXPECT_TRUE(report.diverged.empty());
  });
  cluster.await_flag(sync_stalled);
  cluster.kill(members[0]);
  cluster.flags[sync_ended] = 1;
}

TEST(Sync, ADonorThatChangesDuringAHeadStartLeavesNoMixture) {
  Cluster cluster;
  cluster.options.transport = Transport::tcp;
  cluster.spawn_group(2, [&](Communicator& comm) {
    const bool donates = comm.rank() == 0;
    Model model(donates ? 1 : 2, donates ? 5 : 0, 64);
    // The write goes through the kernel, since a sanitizer would report the race that it stands
    // for.
    const std::jthread changer([&] {
      if (!donates) return;
      cluster.await_flag(sync_stalled);
      Model next(3, 0, 64);
      const iovec from{next.weights.data(), 4 * next.weights.size()};
      const iovec to{model.weights.data(), from.iov_len};
      EXPECT_EQ(::process_vm_writev(::getpid(), &from, 1, &to, 1, 0), from.iov_len);
      cluster.flags[sync_ended] = 1;
    });
    const auto stall = [&](std::uint64_t done, std::uint64_t) {
      if (done == 0) return;
      cluster.flags[sync_stalled] = 1;
      cluster.await_flag(sync_ended);
    };
    ASSERT_TRUE(succeeds(comm.sync(model.state, {.progress = stall})));
    EXPECT_TRUE(model.weights == Model(3, 0, 64).weights);
  });
}

TEST(Sync, ProgressIsReportedOnTheCallersThread) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    using Call = std::pair<std::uint64_t, std::uint64_t>;
    std::vector<Call> calls;
    const auto note = [&, caller = std::this_thread::get_id()](auto done_bytes, auto total_bytes) {
      EXPECT_EQ(std::this_thread::get_id(), caller);
      calls.emplace_back(done_bytes, total_bytes);
    };
    const bool behind = comm.rank() == 1;
    Model model(behind ? 2 : 1, behind ? 1 : 2, lazily_hashed_chunks);
    const std::uint64_t total = comm.sync(model.state, {.progress = note}).value().bytes_received;
    if (behind) {
      ASSERT_GE(calls.size(), 4U);
      EXPECT_EQ(calls.front().first, 0U);
      EXPECT_EQ(calls.back(), Call(total, total));
      for (std::size_t index = 0; index + 1 < calls.size(); ++index) {
        EXPECT_LT(calls[index].first, calls[index].second);
        EXPECT_LE(calls[index + 1].first - calls[index].first, 17 * chunk_of_words_bytes);
      }
      calls.clear();
    }
    comm.sync(model.state, {.progress = note}).value();
    EXPECT_TRUE(calls.empty());

    model.weights[9] ^= behind ? 1 : 0;
    comm.sync(model.state, {.progress = note}).value();
    const std::vector<Call> one_chunk{{0, chunk_of_words_bytes},
                                      {chunk_of_words_bytes, chunk_of_words_bytes}};
    EXPECT_EQ(calls, behind ? one_chunk : std::vector<Call>());
  });
}

TEST(Sync, AnExceptionFromTheProgressCallbackComesOutOnceTheSyncHasEnded) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    const bool behind = comm.rank() == 1;
    Model model(behind ? 2 : 1, behind ? 1 : 2, lazily_hashed_chunks);
    int throws = 0;
    const auto fail = [&](std::uint64_t done_bytes, std::uint64_t /*total_bytes*/) {
      if (done_bytes == 0) return;
      ++throws;
      throw std::domain_error("from the callback");
    };
    if (behind) {
      EXPECT_THROW(std::ignore = comm.sync(model.state, {.progress = fail}), std::domain_error);
      EXPECT_EQ(throws, 1);
    } else {
      EXPECT_EQ(comm.sync(model.state, {.progress = fail}).value().members->size(), 2U);
    }
    EXPECT_TRUE(model.is(1));
    EXPECT_TRUE(model.state.valid());
    expect_working(comm);
  });
}

TEST(Sync, GoesOnWhileTheMasterIsAway) {
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    Model model(comm.rank() + 1, comm.rank());
    ++cluster.flags[sync_founded];
    cluster.await_flag(sync_ended);
    comm.sync(model.state).value();
    EXPECT_TRUE(model.is(2));
  });
  cluster.await_flag(sync_founded, 2);
  cluster.kill_master();
  cluster.flags[sync_ended] = 1;
}

TEST(Sync, AHundredThousandTensors) {
  Cluster cluster;
  cluster.spawn_group(3, [](Communicator& comm) {
    const std::size_t count = sanitized ? 5000 : 100'000;
    std::vector<std::size_t> memory(2 * count);
    std::vector<Tensor> tensors;
    for (std::size_t index = 0; index < count; ++index) {
      tensors.push_back({"layer." + std::to_string(index), borrow_mut(&memory[2 * index], 2)});
      memory[2 * index] = comm.rank() == 2 ? 0 : index;
    }
    auto state = SharedState::create(std::move(tensors)).value();
    EXPECT_EQ(comm.sync(state).value().diverged.size(), comm.rank() == 2 ? count - 1 : 0);
    for (std::size_t index = 0; index < count; ++index) ASSERT_EQ(memory[2 * index], index);
  });
}

TEST(Large, ATensorAboveFourGibibytesIsSynced) {
  if (sanitized) GTEST_SKIP() << "its shadow memory would not fit";
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    // Pages that are only read stay the one zero page, so this takes little memory.
    constexpr std::size_t bytes = (std::size_t{1} << 32) + 1000;
    auto memory = Buffer<std::uint8_t>::allocate(bytes).value();
    const std::size_t marks[] = {0, bytes - 2000, bytes - 1};
    for (const std::size_t at : marks) memory[at] = comm.rank() == 0;
    auto state = SharedState::create({{"huge", borrow_mut(memory)}}).value();
    EXPECT_EQ(comm.sync(state).value().bytes_received, comm.rank() == 0 ? 0 : (2U << 20) + 1000);
    for (const std::size_t at : marks) EXPECT_EQ(memory[at], 1);
  });
}

/// Outer weights and momentum, in whole numbers so that the order of a sum does not matter.
struct OuterState {
  void step(std::int64_t average) {
    momentum = momentum / 2 + average;
    weights -= average + momentum / 2;
  }
  [[nodiscard]] std::int64_t travel(const std::string& peer) const {
    return (weights * 31 + peer.back() * 1000) % 7919;
  }

  std::int64_t weights = 0;
  std::int64_t momentum = 0;
};

TEST(Sync, ADiLoCoPeerDiesAndComesBackInEachPhase) {
  constexpr int phases = 4;
  Cluster cluster;
  const auto train = [&](Communicator& comm, int fatal_phase) {
    const std::string name = (*comm.members())[comm.rank()].name;
    OuterState outer{comm.rank(), comm.rank()};
    OuterState model;
    auto state = SharedState::create({{"weights", borrow_mut(&outer.weights, 1)},
                                      {"momentum", borrow_mut(&outer.momentum, 1)}})
                     .value();
    for (int round = 0;; ++round) {
      const auto reach = [&](int phase) {
        if (round == 2 && phase == fatal_phase) ::raise(SIGKILL);
      };
      reach(0);
      comm.sync(state).value();
      // A joiner's model starts where it comes in. The founders' covers the whole run.
      if (round == 0 && comm.rank() > 1) model = outer;
      ASSERT_EQ(outer.weights, model.weights);
      ASSERT_EQ(outer.momentum, model.momentum);
      if (comm.members()->back().name == "peer-" + std::to_string(2 + phases)) return;
      reach(1);
      std::int64_t travel = outer.travel(name);
      Pending pending = comm.all_reduce(borrow_mut(&travel, 1), Op::avg, retry);
      reach(2);
      const Report report = std::move(pending).wait().value();
      outer.step(travel);
      state.set_revision(state.revision() + 1);
      std::int64_t sum = 0;
      for (const Peer& peer : *report.contributors) sum += model.travel(peer.name);
      model.step(sum / std::ssize(*report.contributors));
      cluster.flags[sync_founded] = 1;
      reach(3);
      comm.admit_peers().value();
    }
  };
  cluster.spawn_group(2, [&](Communicator& comm) { train(comm, -1); });
  for (int phase = 0; phase <= phases; ++phase) {
    const pid_t peer = spawn_joiner(cluster, 2 + phase, sync_founded,
                                    [&](Communicator& comm) { train(comm, phase); });
    if (phase < phases) cluster.await_death(peer);
  }
}

}  // namespace
}  // namespace ferrule::test
