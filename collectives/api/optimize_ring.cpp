#include "collectives/api/optimize_ring.h"

#include <numeric>

#include "collectives/runtime/local_peer.h"
#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

constexpr int max_probe_tries = 3;

/// Starts an errand of the local peer's, and waits for its end.
bool run_errand(detail::CommunicatorImpl& impl,
                const std::function<void(LocalPeer&, Surveyor::Done)>& start) {
  struct Outcome {
    Latch known;
    bool succeeded = false;
  };
  const auto outcome = std::make_shared<Outcome>();
  return impl.in_local_peer([&](LocalPeer& local_peer) {
    start(local_peer, [outcome](bool succeeded) {
      outcome->succeeded = succeeded;
      outcome->known.set();
    });
  }) && impl.await(outcome->known) &&
         outcome->succeeded;
}

Result<Report> meet(detail::CommunicatorImpl& impl, Purpose purpose = Purpose::survey) {
  return impl.wait(*impl.submit({.collective = Collective::barrier, .purpose = purpose}));
}

/// Returns the number of the call.
Result<std::uint64_t> add_up(detail::CommunicatorImpl& impl, std::span<std::uint32_t> values) {
  const auto call = impl.submit(
      {.input = borrow(values), .output = borrow_mut(values), .purpose = Purpose::survey});
  if (const auto done = impl.wait(*call); !done) return done.error();
  return call->number;
}

Result<RingReport> optimize_among_these_members(detail::CommunicatorImpl& impl, Duration max_age) {
  const auto view = impl.view();
  const auto ahead = [&](int distance) {
    return (*view->members)[(view->rank + distance) % view->size()].id;
  };

  // In round d each member probes the one d ranks ahead, so none is probed by two at once.
  std::vector<std::uint32_t> ours(view->size());
  impl.in_local_peer([&](LocalPeer& local_peer) {
    for (int round = 1; round < view->size(); ++round)
      ours[round] = !local_peer.surveyor().is_fresh(ahead(round), max_age);
  });
  std::vector<std::uint32_t> all = ours;
  const auto number = add_up(impl, all);
  if (!number) return number.error();
  for (int round = 1; round < view->size(); ++round) {
    if (all[round] == 0) continue;
    // The end of an epoch cuts a probe short. Without a figure its link is avoided this time.
    for (int tries = ours[round] != 0 ? max_probe_tries : 0; tries > 0; --tries) {
      if (run_errand(impl, [&](LocalPeer& local_peer, Surveyor::Done done) {
            local_peer.probe(ahead(round), std::move(done));
          }))
        break;
    }
    if (const auto met = meet(impl); !met) return met.error();
  }

  std::uint32_t unanswered = !run_errand(impl, [&](LocalPeer& local_peer, Surveyor::Done done) {
    local_peer.surveyor().consult(view->epoch->roster, *number + 1, std::move(done));
  });
  if (const auto agreed = add_up(impl, {&unanswered, 1}); !agreed) return agreed.error();
  if (unanswered > 0) {
    return make_error(ErrorCode::timeout, "optimize_ring in group {}: no ring came from the master",
                      view->epoch->group);
  }
  // The first ends the epoch, and the second runs in the one with the new ring.
  for (const Purpose purpose : {Purpose::reorder, Purpose::survey}) {
    if (const auto met = meet(impl, purpose); !met) return met.error();
  }
  return RingReport{impl.view()->epoch->ring(),
                    std::accumulate(all.begin(), all.end(), std::size_t{0})};
}

}  // namespace

Result<RingReport> optimize_ring(detail::CommunicatorImpl& impl, Duration max_age) {
  while (true) {
    auto report = optimize_among_these_members(impl, max_age);
    if (report || report.error().code != ErrorCode::peer_lost) return report;
  }
}

}  // namespace ferrule
