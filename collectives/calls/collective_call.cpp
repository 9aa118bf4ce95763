#include "collectives/calls/collective_call.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "collectives/calls/digest.h"
#include "collectives/schedules/algorithm_names.h"
#include "engine/base/diagnostics.h"

namespace ferrule {

static_assert(std::is_same_v<std::size_t, std::uint64_t>, "counts are digested as they are stored");

Terms CollectiveCall::prepare(const Epoch& epoch) {
  const Collective collective = request.collective;
  const int root = policy.root_in(epoch);
  shape = {.collective = collective,
           .peers = static_cast<int>(epoch.members.size()),
           .root = root,
           .count = request.count,
           .counts = request.counts,
           .receive_counts = request.receive_counts,
           .scaled = request.reduces() && request.op == Op::premul_sum};
  const Quantization& quantize = request.options.quantize;
  // A group of one sends nothing, so it has no reason to round.
  shape.quantized = quantize.codec != Codec::none && shape.peers > 1;
  shape.error_feedback = shape.quantized && quantize.residual.count > 0;
  const std::size_t sent_bytes = quantize.codec == Codec::bf16 ? 2 : 1;
  algorithm =
      choose_algorithm(shape, shape.quantized ? sent_bytes : size_of(request.type), preferred_);
  digest = digest_of_values(collective, request.purpose, request.type, request.count, request.op,
                            root, request.uneven, policy.on_peer_loss, algorithm, quantize.codec);
  if (request.uneven && collective != Collective::all_to_all) {
    digest = digest_of(request.counts, digest);
  }
  return Terms{digest, request.commits_early()};
}

void CollectiveCall::begin_attempt(const std::shared_ptr<const View>& members, const Plan& plan) {
  ++report.attempts;
  report.bytes_sent = plan.bytes_sent;
  report.bytes_received = plan.bytes_received;
  ran_in = members;
  report.ranges.clear();
  if (resumption) {
    rosters_.emplace(members->epoch->roster, members->members);
    resumption->begin_attempt(request.count, members->epoch);
    for (const Resumption::Origin& origin : resumption->origins()) {
      report.ranges.push_back({origin.offset, origin.count, rosters_.at(origin.epoch->roster)});
    }
  } else if (policy.on_peer_loss == OnPeerLoss::resume && request.count > 0) {
    report.ranges.push_back({0, request.count, members->members});
  }
}

std::string CollectiveCall::describe() const {
  std::string text = fmt::format("called {}", name());
  if (request.purpose == Purpose::user && request.collective != Collective::barrier) {
    const auto shown =
        std::span(request.counts).first(std::min<std::size_t>(request.counts.size(), 8));
    text += request.uneven ? fmt::format(" with [{}{}]", fmt::join(shown, ", "),
                                         shown.size() < request.counts.size() ? ", ..." : "")
                           : fmt::format(" with {}", request.count);
    text += fmt::format(" x {}", name_of(request.type));
    if (request.reduces()) text += fmt::format(", {}", name_of(request.op));
    if (request.has_root()) text += fmt::format(", root {}", shape.root);
    const Codec codec = request.options.quantize.codec;
    if (codec != Codec::none) text += fmt::format(", codec {}", name_of(codec));
  }
  if (request.purpose == Purpose::user && policy.retries()) {
    text += policy.on_peer_loss == OnPeerLoss::resume ? ", resume" : ", retry";
  }
  if (preferred_ != Algorithm::automatic) text += fmt::format(", algorithm {}", name_of(algorithm));
  return text;
}

void CollectiveCall::finish(Result<void> result, const EpochPtr& epoch) {
  learned = epoch;
  if (epoch) report.epoch = epoch->number;
  // Nobody can be admitted while any member is without its master.
  if (is_poll() && tally[1] == 0) report.waiting = tally[0];
  complete(std::move(result));
}

}  // namespace ferrule
