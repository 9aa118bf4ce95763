// A call that resumes, through the real planner, executors and master's repairs, without sockets.
// Attempts stop at seeded random points, with slices half received, and peers die between them.
#include "master/core/repair.h"

#include <cstring>
#include <deque>
#include <list>
#include <random>

#include "collectives/calls/epoch_hierarchy.h"
#include "collectives/executor/executor.h"
#include "collectives/runtime/planner.h"
#include "tests/support/cluster.h"
#include "tests/support/landscape.h"

namespace ferrule::test {
namespace {

struct RepairRecipe {
  int peers;
  std::size_t count;
  Algorithm algorithm;
  std::uint32_t channels;
  bool in_place;
  Quantization quantize;
  bool error_feedback;
  /// Whole numbers that any order of summing adds exactly. Otherwise the order shows in the bits.
  bool exact;
  bool has_sites = false;
};

float input_of(const RepairRecipe& recipe, PeerId peer, std::size_t index) {
  const auto whole = static_cast<float>((peer * 7919 + index * (2 * peer + 1)) % 1021);
  return recipe.exact ? whole : whole / 37 - 11;
}

class RepairGroup {
 public:
  RepairGroup(const RepairRecipe& recipe, OnPeerLoss policy, std::uint32_t seed)
      : recipe_(recipe), random_(seed) {
    std::mt19937 landscape(seed);
    Epoch epoch = recipe.has_sites ? draw_epoch(recipe.peers, landscape)
                                   : epoch_of_sites({recipe.peers}, {}, recipe.peers);
    for (Member& member : epoch.members) member.shared_memory = seed % 2 == 0;
    epoch_ = std::make_shared<const Epoch>(std::move(epoch));
    for (const Member& member : epoch_->members) prepare(peers.emplace_back(member.id), policy);
  }

  /// One attempt, for at most so many events. Returns how many there were.
  std::size_t run(std::size_t limit) {
    hierarchy_ = hierarchy_of(*epoch_);
    for (Participant& peer : peers) start(peer);
    std::size_t events = 0;
    for (; events < limit && !events_.empty(); ++events) {
      std::swap(events_[random_() % events_.size()], events_.back());
      const Event event = std::move(events_.back());
      events_.pop_back();
      event.happen();
    }
    return events;
  }

  /// Ends the attempt, and goes on to the next epoch without so many peers.
  void interrupt(int deaths) {
    std::deque<EpochReport> reports;
    for (Participant& peer : peers) {
      std::vector<Range> finished;
      for (Worker& worker : peer.workers) worker.executor.halt(0, finished);
      peer.call->resumption->add_finished(finished);
    }
    // Frames go on arriving until the verdict, and the copies that were ordered all end.
    for (std::size_t index = 0; index < events_.size(); ++index) {
      const Event event = events_[index];
      if (event.is_copy || random_() % 2 == 0) event.happen();
    }
    events_.clear();
    wires_.clear();
    for (; deaths > 0; --deaths) peers.erase(std::next(peers.begin(), pick(peers.size())));

    Epoch next{.id = epoch_->id + 1,
               .zones = epoch_->zones,
               .within_sites = epoch_->within_sites,
               .between_sites = epoch_->between_sites};
    std::vector<Reporter> reporters;
    for (const Participant& peer : peers) {
      reports.push_back({.progress = {{0, peer.call->resumption->finished()}}});
      reporters.push_back({epoch_->rank_of(peer.id), &reports.back()});
      next.members.push_back(epoch_->members[reporters.back().rank]);
    }
    renumber_sites(next);
    next.roster = epoch_->roster + (next.members.size() < epoch_->members.size() ? 1 : 0);
    const std::vector<Repair> repairs = plan_repairs(*epoch_, reporters, 0);
    const auto kept = repairs.empty() ? std::vector<KeptRange>() : repairs.front().kept;
    for (Participant& peer : peers) {
      ASSERT_TRUE(peer.call->resumption->agrees_with(kept, next, peer.id));
      peer.call->resumption->keep(kept);
      for (Worker& worker : peer.workers) {
        std::size_t budget = SIZE_MAX;
        ASSERT_TRUE(worker.executor.roll_back(0));
        ASSERT_TRUE(worker.executor.restore(budget, [](auto) { return false; }));
      }
    }
    epoch_ = std::make_shared<const Epoch>(std::move(next));
  }

  struct Worker;
  struct Participant {
    explicit Participant(PeerId own_id) : id(own_id) {}

    [[nodiscard]] const std::vector<float>& result() const {
      return output.empty() ? input : output;
    }

    PeerId id;
    std::vector<float> input;
    std::vector<float> output;
    std::vector<float> residual;
    std::shared_ptr<CollectiveCall> call;
    std::list<Worker> workers;
    std::size_t workers_at_work = 0;
  };

  /// One channel of one peer.
  struct Worker final : ExecutorIo {
    Worker(RepairGroup& owner, Participant& own_peer, std::uint32_t index)
        : group(owner),
          peer(own_peer),
          rank(owner.epoch_->rank_of(own_peer.id)),
          channel(index),
          executor(*this, pool(), pool(), {index, owner.recipe_.channels}) {}

    void pump() {
      while (executor.pump()) {
      }
    }

    bool send(int to, const FrameHeader& header, const std::byte* payload,
              std::uint64_t token) override {
      Worker& receiver = *std::next(std::next(group.peers.begin(), to)->workers.begin(), channel);
      group.wires_[{this, &receiver}].push_back({header, payload, token});
      group.events_.push_back({[this, &receiver] { group.deliver(*this, receiver); }});
      return header.length == 0;
    }
    void copy(cuda::Lease*, const cuda::Copy& copy, std::optional<std::uint64_t> token) override {
      if (!token) return void(std::memcpy(copy.target, copy.source, copy.bytes));
      group.events_.push_back({[this, copy, token] {
                                 std::memcpy(copy.target, copy.source, copy.bytes);
                                 executor.on_copied(*token);
                                 pump();
                               },
                               true});
    }
    void await_flag(cuda::Flag, std::uint64_t) override { FAIL(); }
    void await_stream(cuda::Lease&, std::uint64_t) override { FAIL(); }
    void on_done(std::uint64_t) override { --peer.workers_at_work; }
    void on_mismatch(std::uint64_t, int, const std::string& detail) override { FAIL() << detail; }
    void on_violation(int, const std::string& detail) override { FAIL() << detail; }
    void on_out_of_memory() override { FAIL(); }

    RepairGroup& group;
    Participant& peer;
    int rank;
    std::uint32_t channel;
    Executor executor;
  };

  std::list<Participant> peers;

 private:
  struct Event {
    std::function<void()> happen;
    bool is_copy = false;
  };

  struct Frame final : RemotePayload {
    Frame(FrameHeader own_header, const std::byte* own_payload, std::uint64_t own_token)
        : header(own_header), payload(own_payload), token(own_token) {}

    [[nodiscard]] std::size_t read(std::byte* place) const override {
      std::memcpy(place, payload, header.length);
      return header.length;
    }

    FrameHeader header;
    const std::byte* payload;
    std::uint64_t token;
    std::byte* placed_at = nullptr;
  };

  static SlotPool& pool() {
    static Counter bytes;
    static SlotPool shared(bytes);
    return shared;
  }

  std::ptrdiff_t pick(std::size_t choices) {
    return static_cast<std::ptrdiff_t>(random_() % choices);
  }

  void prepare(Participant& peer, OnPeerLoss policy) {
    for (std::size_t index = 0; index < recipe_.count; ++index) {
      peer.input.push_back(input_of(recipe_, peer.id, index));
    }
    if (!recipe_.in_place) peer.output.resize(recipe_.count);
    if (recipe_.error_feedback) peer.residual.assign(recipe_.count, 0.01F);
    Request request{.input = borrow(peer.input),
                    .output = borrow_mut(recipe_.in_place ? peer.input : peer.output),
                    .op = Op::avg,
                    .options = {.on_peer_loss = policy, .quantize = recipe_.quantize}};
    request.options.quantize.residual = borrow_mut(peer.residual);
    if (random_() % 3 == 0) {
      request.input.memory = request.output.memory = MemoryKind::device;
      request.options.quantize.residual.memory = MemoryKind::device;
    }
    ASSERT_TRUE(succeeds(request.validate(0, recipe_.peers)));
    peer.call = std::make_shared<CollectiveCall>(request, recipe_.algorithm);
    peer.call->hierarchy = &hierarchy_;
    peer.call->policy = request.retry_policy(nullptr);
    if (request.resumes()) peer.call->resumption.emplace();
  }

  void start(Participant& peer) {
    if (&peer == &peers.front()) {
      for (Participant& each : peers) {
        each.workers.clear();
        for (std::uint32_t index = 0; index < recipe_.channels; ++index) {
          each.workers.emplace_back(*this, each, index);
        }
      }
    }
    CollectiveCall& call = *peer.call;
    call.prepare(*epoch_);
    // So little that slices have their least size. A slow link sees to that too, and then the first
    // waves need no credit.
    const bool is_slow = hierarchy_.longest().rate() == 1;
    const Budget budget{.collective_bytes = is_slow ? 4 * mib : 16 * kib};
    Job job{.digest = call.digest,
            .plan = Planner(*epoch_, epoch_->rank_of(peer.id), budget).plan_for(call),
            .input = bytes_of(call.request.input).data(),
            .output = bytes_of(call.request.output).data(),
            .residual = bytes_of(call.request.options.quantize.residual).data(),
            .op = Op::avg,
            .peers = static_cast<std::uint32_t>(peers.size()),
            .resumption = call.resumption ? &*call.resumption : nullptr};
    if (recipe_.quantize.rounding == Rounding::stochastic) job.noise = 1000003 * peer.id;
    call.begin_attempt(View::of(epoch_, peer.id, nullptr), *job.plan);
    peer.workers_at_work = std::min(recipe_.channels, job.plan->waves);
    for (Worker& worker : peer.workers) {
      if (worker.channel >= job.plan->waves) continue;
      worker.executor.start(job);
      worker.pump();
    }
  }

  /// The oldest frame of that wire arrives in one of the three ways, or only begins to.
  void deliver(Worker& from, Worker& to) {
    std::deque<Frame>& wire = wires_[{&from, &to}];
    Frame& frame = wire.front();
    const std::size_t way = frame.header.length == 0 ? 0 : random_() % 3;
    if (frame.placed_at != nullptr) {
      std::memcpy(frame.placed_at, frame.payload, frame.header.length);
      to.executor.on_placed(from.rank, frame.header);
    } else if (way == 0) {
      to.executor.on_frame(from.rank, frame.header, {frame.payload, frame.header.length});
    } else if (way == 1) {
      to.executor.on_remote(from.rank, frame.header, frame);
    } else {
      frame.placed_at = to.executor.place(from.rank, frame.header);
      std::memset(frame.placed_at, 0x7F, frame.header.length);
      return events_.push_back({[&, this] { deliver(from, to); }});
    }
    if (frame.header.length > 0) from.executor.on_sent(frame.token);
    wire.pop_front();
    to.pump();
    from.pump();
  }

  RepairRecipe recipe_;
  std::mt19937 random_;
  EpochPtr epoch_;
  Hierarchy hierarchy_;
  std::vector<Event> events_;
  std::map<std::pair<Worker*, Worker*>, std::deque<Frame>> wires_;
};

RepairRecipe draw_recipe(std::mt19937& random, bool exact, bool has_sites) {
  constexpr std::array algorithms{Algorithm::ring,   Algorithm::ring, Algorithm::halving,
                                  Algorithm::direct, Algorithm::tree, Algorithm::doubling};
  RepairRecipe recipe{.peers = static_cast<int>(2 + random() % 5),
                      .count = 3000 + random() % 150'000,
                      .algorithm = algorithms[random() % algorithms.size()],
                      .channels = static_cast<std::uint32_t>(1 + random() % 3),
                      .in_place = random() % 4 != 0,
                      .exact = exact,
                      .has_sites = has_sites};
  if (has_sites) recipe.peers += 2;
  if (has_sites && random() % 4 != 0) recipe.algorithm = Algorithm::hierarchical;
  if (exact || random() % 3 == 0) return recipe;
  recipe.quantize = {static_cast<Codec>(1 + random() % 5), static_cast<Rounding>(random() % 2)};
  recipe.error_feedback = random() % 2 == 0;
  recipe.quantize.between_sites = has_sites && random() % 2 == 0;
  if (random() % 3 == 0) {
    recipe.quantize = {.between_sites = recipe.quantize.between_sites,
                       .top_k = random() % 2 == 0 ? 1 : 0.03,
                       .value_bits = 8};
  }
  return recipe;
}

/// The second half of them have sites.
constexpr std::uint32_t repair_seeds = sanitized ? 50 : 500;

TEST(Repair, WithTheSameMembersGivesTheBitsAndTheResidualOfAPlainCall) {
  for (std::uint32_t seed = 0; seed < repair_seeds; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const RepairRecipe recipe = draw_recipe(random, false, seed >= repair_seeds / 2);
    RepairGroup plain(recipe, OnPeerLoss::fail, seed);
    const std::size_t events = plain.run(SIZE_MAX);
    RepairGroup disturbed(recipe, OnPeerLoss::resume, seed);
    for (std::size_t resets = 1 + random() % 3; resets > 0; --resets) {
      disturbed.run(random() % (events / resets + 1));
      ASSERT_NO_FATAL_FAILURE(disturbed.interrupt(0));
    }
    disturbed.run(SIZE_MAX);
    for (auto twin = plain.peers.begin(); const auto& peer : disturbed.peers) {
      ASSERT_EQ(peer.workers_at_work, 0U);
      ASSERT_TRUE(peer.result() == twin->result());
      ASSERT_TRUE(peer.residual == twin++->residual);
      ASSERT_EQ(peer.call->report.ranges.size(), 1U);
    }
  }
}

/// Each range is the average of its own contributors, up to that error.
void expect_averages(const RepairRecipe& recipe, const RepairGroup::Participant& peer,
                     float error) {
  std::size_t index = 0;
  for (const ReducedRange& range : peer.call->report.ranges) {
    ASSERT_EQ(range.offset, index);
    for (; index < range.offset + range.count; ++index) {
      float sum = 0;
      for (const Peer& other : *range.contributors) sum += input_of(recipe, other.id, index);
      const float average = sum / static_cast<float>(range.contributors->size());
      if (std::abs(peer.result()[index] - average) <= error) continue;
      FAIL() << "element " << index << " is " << peer.result()[index] << ", not " << average;
    }
  }
  ASSERT_EQ(index, recipe.count);
}

TEST(Repair, AfterDeathsEachRangeIsTheAverageOfItsContributors) {
  std::size_t with_three_rosters = 0;
  for (std::uint32_t seed = 0; seed < repair_seeds; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const RepairRecipe recipe = draw_recipe(random, seed % 3 != 0, seed >= repair_seeds / 2);
    const std::size_t events = RepairGroup(recipe, OnPeerLoss::resume, seed).run(SIZE_MAX);
    RepairGroup group(recipe, OnPeerLoss::resume, seed);
    for (std::size_t share = 1; share < 8 && group.peers.size() > 1; share *= 2) {
      group.run(random() % (events / share + 1));
      ASSERT_NO_FATAL_FAILURE(group.interrupt(random() % 5 == 0 ? 0 : 1));
    }
    group.run(SIZE_MAX);
    // The inputs lie within 17 of 0, and 4 bits leave steps of a seventh of that for each peer.
    float error = recipe.exact ? 0 : recipe.quantize.codec == Codec::none ? 1e-4F : 8;
    // A range whose last holder dies is encoded again, with what its first encoding has lost.
    if (recipe.quantize.top_k == 1) error = 2 * 17.0F / 254 + 0.01F;
    if (recipe.quantize.top_k == 0.03) error = recipe.error_feedback ? 3 * 17 : 17;
    std::set<std::size_t> rosters;
    for (const auto& peer : group.peers) {
      ASSERT_EQ(peer.workers_at_work, 0U);
      ASSERT_TRUE(peer.result() == group.peers.front().result());
      ASSERT_NO_FATAL_FAILURE(expect_averages(recipe, peer, error));
      for (const auto& range : peer.call->report.ranges) rosters.insert(range.contributors->size());
    }
    with_three_rosters += rosters.size() >= 3 ? 1 : 0;
  }
  EXPECT_GT(with_three_rosters, 0U);
}

}  // namespace
}  // namespace ferrule::test
