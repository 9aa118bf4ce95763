#include "bench/backends/ferrule/sync.h"

#include <fmt/format.h>

#include <cstring>

#include "bench/backends/ferrule/ferrule_backend.h"
#include "bench/harness/data.h"
#include "bench/harness/loopback.h"
#include "bench/harness/report.h"
#include "simd/hash.h"

namespace ferrule::bench {
namespace {

/// The last rank is the one that differs, and rank 0 always has the state.
class SyncTrial {
 public:
  SyncTrial(Communicator& communicator, const Options& options, const Case& what, Connection raw)
      : communicator_(communicator),
        backend_(communicator, options),
        options_(options),
        raw_(raw),
        memory_(what.bytes()),
        count_(what.count),
        pattern_(Data(what, options.seed).input(0)),
        is_last_(backend_.rank == backend_.peers - 1),
        row_{what} {
    pattern_.fill(memory_.data, count_);
  }

  SyncRow run() {
    for (int iteration = -options_.warmups; iteration < options_.iterations; ++iteration) {
      keep_ = iteration >= 0;
      // All are joiners in a new group, and its links are as cold as a real joiner's.
      Communicator group = communicator_.split(0, 0).value();
      SharedState state =
          SharedState::create({{"state", {memory_.data, count_, pattern_.type}}}).value();
      const auto sync = [&](bool stale) {
        state.set_revision(stale ? 0 : 1);
        return group.sync(state).value().bytes_received;
      };
      time(row_.socket, [&] { return cross_socket(); });
      if (is_last_) std::memset(memory_.data, 0, memory_.bytes);
      time(row_.catch_up, [&] { return sync(is_last_); });
      time(row_.hash, [&] { return simd::hash_of({memory_.data, memory_.bytes}), 0; });
      time(row_.unchanged, [&] { return sync(false); });
      if (is_last_) memory_.data[memory_.bytes / 2] ^= std::byte{1};
      time(row_.one_bit, [&] { return sync(is_last_); });
    }
    double totals[] = {wrong_, peak_resident_bytes() - static_cast<double>(memory_.bytes)};
    backend_.maximum(totals);
    row_.wrong = static_cast<std::size_t>(totals[0]);
    row_.extra_memory_bytes = static_cast<std::size_t>(std::max(totals[1], 0.0));
    return row_;
  }

 private:
  /// `step` returns the bytes that this peer received.
  void time(SyncRow::Step& results, const std::function<std::size_t()>& step) {
    backend_.barrier();
    const Clock::time_point start = Clock::now();
    const auto bytes = static_cast<double>(step());
    double most[] = {Microseconds(Clock::now() - start).count(), bytes};
    backend_.maximum(most);
    if (options_.checks > 0)
      wrong_ += static_cast<double>(pattern_.count_wrong(memory_.data, count_));
    if (keep_) results.times_us.push_back(most[0]);
    results.bytes_moved = static_cast<std::size_t>(most[1]);
  }

  std::size_t cross_socket() {
    if (backend_.rank != 0 && !is_last_) return 0;
    for (std::span rest(memory_.data, memory_.bytes); !rest.empty();) {
      const std::size_t bytes = std::min(rest.size(), options_.segment_bytes);
      rest = rest.subspan(checked(is_last_ ? recv(raw_.receiver, rest.data(), bytes, MSG_WAITALL)
                                           : send(raw_.sender, rest.data(), bytes, MSG_NOSIGNAL),
                                  "the plain socket"));
    }
    return memory_.bytes;
  }

  Communicator& communicator_;
  FerruleBackend backend_;
  const Options& options_;
  Connection raw_;
  Memory memory_;
  std::size_t count_;
  Pattern pattern_;
  bool is_last_;
  bool keep_ = false;
  double wrong_ = 0;
  SyncRow row_;
};

}  // namespace

void run_sync(const Options& options) {
  const Connection raw = connect_loopback(options);
  Children children(options);
  start_local_group(children, options, [&](Communicator& communicator) {
    std::vector<SyncRow> rows;
    std::size_t wrong = 0;
    for (const Case& what : options.cases) {
      wrong += rows.emplace_back(SyncTrial(communicator, options, what, raw).run()).wrong;
    }
    if (communicator.rank() == 0) finish_report(options, rows);
    communicator.barrier().wait().value();
    if (wrong > 0) throw std::runtime_error(fmt::format("{} elements were wrong", wrong));
  });
  children.wait();
}

}  // namespace ferrule::bench
