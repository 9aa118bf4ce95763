// Bulletins, wishes, answers and time into a subscriber and a publisher. Each frame starts as what
// an honest follower might say next, so that downloads end, and is then changed at will.
#include <array>
#include <deque>

#include "collectives/publishing/publication.h"
#include "collectives/publishing/subscription.h"
#include "tests/fuzz/damage.h"
#include "tests/fuzz/messages.h"

namespace ferrule::fuzz {
namespace {

using namespace publishing;
using namespace std::chrono_literals;

/// Sources have the wires with their ids, and askers those that follow.
constexpr std::uint64_t source_count = 3;
constexpr std::uint64_t asker_count = 2;

SnapshotPtr snapshot_of(std::size_t bytes, std::size_t revision, const SnapshotPtr& previous) {
  const LayoutPtr layout = Layout::create({{"weights", bytes}}, 64).value();
  std::vector<BlockPtr> blocks;
  for (std::size_t index = 0; index < layout->chunks.size(); ++index) {
    std::vector<std::byte> values(layout->chunks[index].size,
                                  static_cast<std::byte>(bytes + index));
    values[0] = static_cast<std::byte>(revision / (1 + index));
    blocks.push_back(Block::after(previous ? previous->blocks[index] : nullptr, values, 1));
  }
  return Snapshot::of(layout, std::move(blocks));
}

/// Four revisions each of a whole state, of its two shards, and of another state.
const std::vector<Holding>& library() {
  static const std::vector<Holding> holdings = [] {
    std::vector<Holding> all;
    for (const auto& sizes : std::vector<std::vector<std::size_t>>{{192}, {128, 64}, {70}}) {
      std::vector<SnapshotPtr> shards(sizes.size());
      for (std::size_t revision = 0; revision < 4; ++revision) {
        Edition edition{all.size() + 1, revision};
        for (std::size_t shard = 0; shard < sizes.size(); ++shard) {
          shards[shard] = snapshot_of(sizes[shard], revision, shards[shard]);
          edition.roots.push_back(shards[shard]->manifest.root);
        }
        all.push_back({edition, shards});
      }
    }
    return all;
  }();
  return holdings;
}

class Harness final : FollowerIo {
 public:
  explicit Harness(Input& input) : input_(input) {
    for (const Holding& each : library()) {
      for (const Root root : each.edition.roots) input_.remember(root);
    }
    for (WireId wire = 1; wire <= source_count; ++wire) states_[wire] = {wire};
    stock_source();
  }

  void run() {
    while (!input_.empty()) {
      act(input_.below(12));
      // A time that is not ahead would make the node spin.
      if (!input_.rarely()) FERRULE_ASSERT(follower_.advance(now_) > now_);
      check_holding();
    }
  }

 private:
  /// The wires of an honest source that has everything, or a part of it.
  struct Answers final : FollowerIo {
    void report() override {}
    void keep_sources(std::span<const Contact> /*sources*/) override {}
    [[nodiscard]] SourceState state_of(std::uint64_t /*source*/) const override { return {}; }
    void send(WireId wire, const Frame& frame) override { queue.emplace_back(wire, frame); }
    bool has_room(WireId /*wire*/) override { return true; }

    std::deque<std::pair<WireId, Frame>> queue;
  };

  void act(std::size_t action) {
    switch (action) {
      case 0:
      case 1:
        return announce();
      case 2:
      case 3:
        return wish();
      case 4:
        now_ += input_.below(16) * 500ms;
        return;
      case 5:
        return change_source();
      case 6:
        return stock_source();
      case 7:
        room_ = input_.below(8);
        return follower_.on_closed(source_count + input_.below(asker_count + 1));
      case 8:
        return publish();
      default:
        return answer();
    }
  }

  const Holding& any_holding() { return library()[input_.below(library().size())]; }

  void announce() {
    Follow follow;
    follower_.describe(follow);
    FERRULE_ASSERT(follow.offers.size() <= max_offers && follow.held.is_valid());
    Bulletin bulletin{follow.serial, any_holding().edition, {{1}}, {{2}, {3}}};
    const std::optional<Message> received = as_received(input_, std::move(bulletin));
    if (received) follower_.on_bulletin(std::get<Bulletin>(*received));
  }

  void publish() {
    const Holding& holding = any_holding();
    publication_.add(holding.snapshots.front(), holding.edition.revision, input_.number());
  }

  Frame tampered(Frame frame) {
    if (!input_.rarely()) return frame;
    FrameHeader header{.kind = frame.kind,
                       .call = frame.root,
                       .digest = frame.sequence,
                       .wave = frame.shard,
                       .tag = frame.tag};
    if (input_.flag()) input_.mutate(header);
    if (input_.flag()) {
      header.kind =
          static_cast<FrameKind>(static_cast<std::size_t>(FrameKind::wish) + input_.below(5));
    }
    return {header.kind, header.call, header.digest,
            header.wave, header.tag,  copy_of(damaged(input_, frame.payload->bytes()))};
  }

  void wish() {
    const Edition& edition = any_holding().edition;
    const auto shard = static_cast<std::uint32_t>(input_.below(edition.roots.size()));
    std::vector<WantedChunk> chunks(input_.below(4));
    for (WantedChunk& chunk : chunks) {
      chunk = {any_holding().snapshots.front()->manifest.hashes.front(), input_.below(4)};
    }
    const WireId wire = source_count + 1 + input_.below(asker_count);
    const Frame frame{FrameKind::wish,
                      edition.roots[shard],
                      edition.sequence,
                      shard,
                      static_cast<std::uint32_t>(input_.below(4)),
                      copy_of(std::as_bytes(std::span(chunks)))};
    if (!follower_.on_wish(wire, tampered(frame))) follower_.on_closed(wire);
  }

  void answer() {
    source_.advance();
    if (answers_.queue.empty()) return;
    const auto [wire, frame] = answers_.queue.front();
    if (!input_.rarely()) answers_.queue.pop_front();
    follower_.on_answer(wire, tampered(frame), now_);
  }

  void change_source() {
    const WireId wire = 1 + input_.below(source_count);
    states_[wire] = {input_.flag() ? wire : 0, input_.rarely(), input_.rarely(), input_.rarely()};
  }

  void stock_source() {
    std::vector<SnapshotPtr> snapshots;
    for (const Holding& each : std::span(library()).subspan(input_.below(library().size()))) {
      snapshots.insert(snapshots.end(), each.snapshots.begin(), each.snapshots.end());
    }
    source_.stock(std::move(snapshots), any_holding().edition, sequence_limit);
  }

  /// Whatever was said, it holds only the bytes that its edition's roots name.
  void check_holding() const {
    const auto& holding = subscription_.holding();
    if (!holding) return;
    FERRULE_ASSERT(holding->snapshots.size() == holding->edition.roots.size());
    for (std::size_t shard = 0; shard < holding->snapshots.size(); ++shard) {
      const Snapshot& held = *holding->snapshots[shard];
      std::vector<BlockPtr> blocks;
      blocks.reserve(held.blocks.size());
      for (const BlockPtr& block : held.blocks) blocks.push_back(Block::of(block->bytes));
      FERRULE_ASSERT(Snapshot::of(held.manifest.layout, std::move(blocks))->manifest.root ==
                     holding->edition.roots[shard]);
    }
  }

  void report() override {}

  void keep_sources(std::span<const Contact> sources) override {
    listed_.clear();
    for (const Contact& each : sources) listed_.insert(each.id);
  }

  [[nodiscard]] SourceState state_of(std::uint64_t source) const override {
    // The real wires know no other.
    FERRULE_ASSERT(listed_.contains(source));
    return source <= source_count ? states_.at(source) : SourceState();
  }

  void send(WireId wire, const Frame& frame) override {
    if (wire > source_count) return FERRULE_ASSERT(frame.payload != nullptr);
    // Nobody may be able to make it send a wish that its source refuses.
    Frame arrived = frame;
    if (!arrived.payload) arrived.payload = copy_of({});
    FERRULE_ASSERT(source_.on_wish(wire, arrived));
  }

  bool has_room(WireId /*wire*/) override { return room_ > 0 && room_-- > 0; }

  Input& input_;
  TimePoint now_{1h};
  std::size_t room_ = 16;
  std::set<std::uint64_t> listed_;
  std::array<SourceState, source_count + 1> states_{};
  Answers answers_;
  Server source_{answers_};
  Subscription subscription_{*this, {library().front().snapshots.front(), input_.flag(), 3s}};
  Publication publication_{*this, 0, input_.flag() ? 2U : 1U};
  Follower& follower_ = input_.rarely() ? static_cast<Follower&>(publication_) : subscription_;
};

}  // namespace
}  // namespace ferrule::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  ferrule::fuzz::Input input(data, size);
  ferrule::fuzz::Harness(input).run();
  return 0;
}
