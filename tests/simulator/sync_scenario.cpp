// One seed of a sync: draws the peers' states, standings, strategies and sites, and judges the
// outcome.
#include <algorithm>
#include <map>

#include "tests/simulator/scenario.h"
#include "tests/simulator/sync_world.h"

namespace ferrule::simulator {
namespace {

/// No manifest or list of wishes has this size, so the world can tell a chunk by it.
constexpr std::size_t simulated_chunk_bytes = 1001;

struct Holder {
  std::string shared;
  std::string own;
  std::string shared_before{};
  std::string own_before{};
  std::uint64_t revision = 0;
  bool synced = false;
  bool electable = false;
  int seniority = 0;
  std::size_t other_states = 0;
  bool misshapen = false;
};

class SyncScenario {
 public:
  explicit SyncScenario(std::uint64_t seed) : random_(seed) {
    const std::size_t peers = 1 + random_() % 9;
    for (std::size_t tensor = random_() % 6; tensor > 0; --tensor) {
      sizes_.push_back(random_() % (one_in(2) ? 100 : one_in(3) ? 40'000 : 4000));
    }
    own_bytes_ = one_in(2) ? 0 : 1 + random_() % 2000;
    sites_ = 1 + random_() % 3;
    has_closed_peers_ = one_in(2);
    is_sparse_ = one_in(3);
    for (std::size_t id = 0; id < peers; ++id) add_peer();
    if (one_in(2)) faults_.kills = one_in(2) ? 1 : 3;
    if (one_in(8)) faults_.corruptions = 1 + static_cast<int>(random_() % 4);
    faults_.deadline_passes = one_in(8);
  }

  Report play() {
    require(world_.run(faults_), "progress: a sync never ended");
    for (const SyncWorld::Peer& peer : world_.peers) judge_memory(peer, holders_[peer.id]);
    judge_outcomes();
    judge_ways();
    for (const SyncWorld::Peer& peer : world_.peers) judge_report(peer, holders_[peer.id]);
    report_.events = world_.events;
    return report_;
  }

 private:
  bool one_in(unsigned odds) { return random_() % odds == 0; }
  void count(Counter counter) { ++report_.counters[static_cast<std::size_t>(counter)]; }
  void require(bool condition, const char* violation) {
    if (!condition && report_.violation.empty()) report_.violation = violation;
  }

  void add_peer() {
    SyncWorld::Peer& peer = world_.peers.emplace_back(world_, static_cast<int>(holders_.size()));
    Holder& holder = holders_.emplace_back();
    holder.misshapen = one_in(40);
    // Versions differ in some bytes, so that they share some chunks. A sparse one often has the
    // sample of another.
    const std::size_t version = random_() % 3;
    const std::size_t stride = (is_sparse_ ? 4900 : 700) * version;
    for (const std::size_t size : sizes_) holder.shared.append(size, 'a');
    for (std::size_t at = version; version > 0 && at < holder.shared.size(); at += stride) {
      holder.shared[at] = static_cast<char>('a' + version);
    }
    holder.own.assign(own_bytes_, static_cast<char>('A' + peer.id));
    std::vector<Tensor> list{{holder.misshapen ? "odd" : "own", borrow_mut(holder.own), true}};
    for (char* next = holder.shared.data(); const std::size_t size : sizes_) {
      list.push_back(
          {std::to_string(list.size()), borrow_mut(std::exchange(next, next + size), size)});
    }
    peer.tensors = Tensors::create(std::move(list), simulated_chunk_bytes).value();
    peer.tensors->revision = holder.revision = random_() % 3;
    peer.tensors->valid = !one_in(12);
    if (one_in(8)) peer.strategy = one_in(3) ? SyncStrategy::send_only : SyncStrategy::receive_only;
    peer.passes_on = peer.strategy == SyncStrategy::receive_only && one_in(2);
    peer.admissions = one_in(3) ? 1 : 0;
    peer.site = random_() % sites_;
    peer.closed = has_closed_peers_ && one_in(2);
    holder.synced = one_in(2);
    if (holder.synced) peer.history[peer.tensors->layout_digest] = {Standing::synced};
    holder.other_states = one_in(3) ? 1 : 0;
    if (holder.other_states > 0) peer.history[0] = {Standing::synced};
    holder.electable = peer.tensors->valid && peer.strategy != SyncStrategy::receive_only;
    const bool senior = holder.synced || peer.strategy == SyncStrategy::send_only;
    holder.seniority = senior ? 2 : static_cast<int>(holder.other_states);
    holder.shared_before = holder.shared;
    holder.own_before = holder.own;
    was_valid_.push_back(peer.tensors->valid);
  }

  template <class Predicate>
  [[nodiscard]] std::ptrdiff_t holders(Predicate predicate) const {
    return std::count_if(holders_.begin(), holders_.end(), predicate);
  }

  void judge_memory(const SyncWorld::Peer& peer, const Holder& holder) {
    const bool untouched = holder.shared == holder.shared_before && holder.own == holder.own_before;
    require(untouched || peer.strategy != SyncStrategy::send_only, "strategy: it was overwritten");
    require(holder.own == holder.own_before || !holder.synced, "own tensors: a member lost its");
    const SyncRecord& record = peer.history.at(peer.tensors->layout_digest);
    require(peer.history.size() == 1 + holder.other_states &&
                (!holder.synced || record.standing == Standing::synced),
            "standing: a member lost it");
    if (!peer.tensors->valid) return count(Counter::sync_left_invalid);
    const auto is_source = [&](const Holder& other) {
      return other.electable && other.misshapen == holder.misshapen &&
             other.shared_before == holder.shared && other.revision == peer.tensors->revision;
    };
    const bool as_before =
        untouched && was_valid_[peer.id] && peer.tensors->revision == holder.revision;
    require(as_before || holders(is_source) > 0, "validity: a mixture passes for a state");
    const auto is_junior_source = [&](const Holder& other) {
      return is_source(other) && other.seniority < 2;
    };
    require(as_before || peer.killed || holders(is_junior_source) > 0 ||
                record.standing == Standing::synced,
            "standing: a copy of the live model ranks as a joiner's");
    require(holders([&](const Holder& other) { return other.own_before == holder.own; }) > 0,
            "own tensors: they are a mixture");
  }

  /// Putting off the hashes must not show in a report, nor cost a round where nothing is new.
  void judge_report(const SyncWorld::Peer& peer, const Holder& holder) {
    if (peer.fetched_unhashed) count(Counter::sync_moved_while_hashing);
    if (peer.killed || !peer.outcome || !*peer.outcome) return;
    const SyncReport& report = **peer.outcome;
    std::vector<Hash> hashes;
    std::set<std::string> changed;
    std::uint64_t changed_bytes = 0;
    for (std::size_t index = 0; const Chunk& chunk : peer.tensors->chunks) {
      const bool is_shared = index++ < peer.tensors->shared_chunks;
      if (is_shared) hashes.push_back(simd::hash_of(chunk.bytes));
      const std::string_view now(reinterpret_cast<char*>(chunk.bytes.data()), chunk.bytes.size());
      const std::string_view before = is_shared ? holder.shared_before : holder.own_before;
      const auto offset = now.data() - (is_shared ? holder.shared : holder.own).data();
      if (now == before.substr(offset, now.size())) continue;
      changed.insert(peer.tensors->list[chunk.tensor].name);
      changed_bytes += now.size();
    }
    const Hash hash = simd::hash_of(std::as_bytes(std::span(hashes)));
    require(report.hash == hash.low + hash.high, "report: the hash is not that of the bytes");
    require(std::ranges::includes(report.diverged, changed), "report: it hides a tensor");
    require(std::ranges::is_sorted(peer.progress, {}, [](auto call) { return call.first; }),
            "progress: it went back");
    require(report.bytes_received == (peer.progress.empty() ? 0 : peer.progress.back().first),
            "progress: it missed the end");
    if (faults_.kills > 0 || faults_.corruptions > 0 || faults_.deadline_passes) return;
    require(peer.progress.empty() || peer.progress.back().second == report.bytes_received,
            "progress: the total is wrong");
    // Tensors that may differ move again if a senior peer takes over as the winner.
    require(own_bytes_ > 0 || (report.diverged.size() == changed.size() &&
                               report.bytes_received == changed_bytes),
            "economy: a chunk moved that did not differ");
    const bool is_routine = std::ranges::all_of(world_.peers, [&](const SyncWorld::Peer& other) {
      const Holder& theirs = holders_[other.id];
      return theirs.synced && other.admissions == 0 && was_valid_[other.id] &&
             theirs.misshapen == holder.misshapen && theirs.shared_before == holder.shared;
    });
    require(!is_routine || peer.gathers == 1, "economy: a routine sync took a second round");
  }

  /// The rule of docs/state.md, as a search.
  [[nodiscard]] const Holder* expected_winner() const {
    const Holder* best = nullptr;
    const auto key = [&](const Holder& holder) {
      return std::tuple(holder.seniority, holder.revision, holders([&](const Holder& other) {
                          return other.electable && other.seniority == holder.seniority &&
                                 other.revision == holder.revision &&
                                 other.misshapen == holder.misshapen &&
                                 other.shared_before == holder.shared_before;
                        }));
    };
    for (const Holder& holder : holders_) {
      if (holder.electable && (best == nullptr || key(holder) > key(*best))) best = &holder;
    }
    return best;
  }

  void judge_outcomes() {
    const SyncWorld::Peer* first = nullptr;
    int killed = 0;
    bool member_survives = false;
    for (const SyncWorld::Peer& peer : world_.peers) {
      const Holder& holder = holders_[peer.id];
      killed += peer.killed;
      if (peer.left) count(Counter::sync_joiner_left);
      require(!peer.left || !holder.synced, "eviction: a member left");
      if (peer.killed || peer.left) continue;
      if (first == nullptr) first = &peer;
      const Result<SyncReport>& outcome = *peer.outcome;
      member_survives = member_survives || (holder.synced && holder.electable);
      require(outcome ? first->outcome->has_value()
                      : !*first->outcome && outcome.error().code == first->outcome->error().code,
              "one outcome: survivors differ");
      if (!outcome || !*first->outcome) continue;
      require(peer.tensors->valid && holder.shared == holders_[first->id].shared &&
                  outcome->revision == (*first->outcome)->revision &&
                  outcome->lost_revision == (*first->outcome)->lost_revision,
              "same bits: survivors differ");
      require(outcome->diverged.empty() <= (holder.shared == holder.shared_before),
              "report: it hides a change");
    }
    if (first == nullptr) return;
    const Result<SyncReport>& outcome = *first->outcome;
    const auto members = holders([](const Holder& one) { return one.synced && one.electable; });
    if (!outcome) {
      const ErrorCode code = outcome.error().code;
      count(code == ErrorCode::no_state  ? Counter::sync_failed_no_state
            : code == ErrorCode::timeout ? Counter::sync_failed_timeout
                                         : Counter::sync_failed_mismatch);
      require(code != ErrorCode::no_state || members <= killed || killed > 1,
              "last copy: one death lost every member's state");
      require(code != ErrorCode::timeout || faults_.deadline_passes, "cause: no deadline passed");
      return;
    }
    count(outcome->lost_revision ? Counter::sync_from_older_revision : Counter::sync_succeeded);
    const auto won = [&](const Holder& holder) {
      return holder.shared_before == holders_[first->id].shared &&
             holder.revision == outcome->revision;
    };
    require(killed > 0 || won(*expected_winner()), "election: another state won");
    require(!member_survives || killed > 1 || holders([&](const Holder& holder) {
                                                return holder.seniority == 2 && won(holder);
                                              }) > 0,
            "election: a joiner overwrote a live model");
  }

  static bool may_send(const SyncWorld::Peer& peer) {
    return peer.strategy != SyncStrategy::receive_only || peer.passes_on;
  }

  /// Whether it ended with the state that it began with, and had every right to give that to
  /// others.
  [[nodiscard]] bool was_donor(const SyncWorld::Peer& peer) const {
    const Holder& holder = holders_[peer.id];
    return holder.electable && *peer.outcome && holder.shared == holder.shared_before &&
           (own_bytes_ == 0 || holder.seniority == 2);
  }

  /// Who got chunks from whom.
  void judge_ways() {
    const auto& peers = world_.peers;
    const auto lost = std::count_if(peers.begin(), peers.end(),
                                    [](const auto& peer) { return peer.killed || peer.left; });
    std::map<std::uint32_t, std::set<int>> fed_from_outside;
    for (const SyncWorld::Peer& peer : peers) {
      for (const int id : peer.sources) {
        const SyncWorld::Peer& source = peers[id];
        require(may_send(source), "strategy: a receive-only peer sent");
        if (source.site != peer.site) fed_from_outside[peer.site].insert(peer.id);
        if (lost == 0) judge_choice(peer, source);
      }
    }
    // A corrupt chunk spoils a download, and another peer of that site may make the next.
    // A senior peer that is repaired takes over as the winner, and its own tensors then cross too.
    const Holder* winner = expected_winner();
    const auto successors = holders([&](const Holder& holder) {
      return own_bytes_ > 0 && winner != nullptr && holder.seniority > winner->seniority;
    });
    const auto most_fed = 1 + lost + faults_.corruptions + successors;
    for (const SyncWorld::Peer& peer : peers) {
      const std::set<int>& fed = fed_from_outside[peer.site];
      require(!may_send(peer) || peer.killed || peer.left || std::ssize(fed) <= most_fed,
              "crossing: the state entered a site more than once");
      const auto is_fed = [&](int id) { return fed.contains(id); };
      if (std::any_of(peer.sources.begin(), peer.sources.end(), is_fed)) {
        count(Counter::sync_passed_on_in_site);
      }
    }
  }

  void judge_choice(const SyncWorld::Peer& receiver, const SyncWorld::Peer& source) {
    const bool crossed = source.site != receiver.site;
    for (const SyncWorld::Peer& other : world_.peers) {
      if (!was_donor(other)) continue;
      const bool is_local = other.site == receiver.site;
      require(!crossed || !is_local, "crossing: a donor in the site was passed over");
      require(!receiver.closed || !source.closed || other.closed || (!crossed && !is_local),
              "relay: a donor with a direct link was passed over");
    }
  }

  std::mt19937_64 random_;
  std::size_t sites_ = 1;
  bool has_closed_peers_ = false;
  bool is_sparse_ = false;
  std::vector<std::size_t> sizes_;
  std::size_t own_bytes_ = 0;
  std::deque<Holder> holders_;
  std::vector<bool> was_valid_;
  SyncWorld world_{random_};
  SyncWorld::Faults faults_;
  Report report_;
};

}  // namespace

Report simulate_sync(std::uint64_t seed) { return SyncScenario(seed).play(); }

}  // namespace ferrule::simulator
