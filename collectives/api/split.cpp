// `Communicator::split`. The members learn each other's colours, join their new groups, and then
// tell each other how that went, so that it succeeds on all survivors or on none.
#include <algorithm>

#include "collectives/api/communicator_impl.h"
#include "collectives/calls/digest.h"
#include "engine/base/diagnostics.h"
#include "engine/net/address.h"

namespace ferrule {
namespace {

using detail::CommunicatorImpl;

struct Wish {
  int color;
  int key;
};

/// Fails with `peer_lost` unless the members are those that the caller believes in.
template <class T>
Result<std::uint64_t> tell_all(CommunicatorImpl& impl, const T& own, std::vector<T>& all,
                               std::chrono::milliseconds timeout) {
  all.resize(impl.view()->size());
  const auto call = impl.submit({.collective = Collective::all_gather,
                                 .input = {&own, sizeof(T)},
                                 .output = {all.data(), all.size() * sizeof(T)},
                                 .options = {.timeout = timeout},
                                 .purpose = Purpose::split});
  if (const auto gathered = impl.wait(*call); !gathered) return gathered.error();
  return call->number;
}

JoinOptions options_for(const CommunicatorImpl& parent, const View& view,
                        std::span<const Wish> wishes, std::uint64_t call) {
  const auto [color, key] = wishes[view.rank];
  JoinOptions options = parent.options();
  options.group = fmt::format("{}/{:016x}/{}", options.group.substr(0, 48),
                              digest_of_values(view.epoch->lineage, call), color);
  options.name = (*view.members)[view.rank].name;
  options.min_peers = std::count_if(wishes.begin(), wishes.end(),
                                    [color = color](Wish wish) { return wish.color == color; });
  options.rank_key = std::int64_t{key} * std::int64_t{max_peers} + view.rank;
  // The others are on their way, so only one that cannot join at all makes this run out.
  options.connect_timeout = options.join_timeout =
      3 * options.peer_timeout + options.connect_timeout;
  options.stop = parent.abort_token();
  // The member that fixed the parent's topology may have another colour.
  if (view.epoch->has_fixed_topology()) options.topology = TopologyMode::fixed;
  // An advertised port leads to the parent.
  for (std::string* advertised : {&options.advertise, &options.advertise_backup}) {
    if (!advertised->empty()) *advertised = Endpoint::parse(*advertised, 0)->host;
  }
  return options;
}

/// The same code on all members: that of the first whose own join failed, since the others of its
/// colour only ran out of time.
Result<void> verdict_on(std::span<const ErrorCode> codes, const View& view, const Error* own) {
  auto failed = std::find_if(codes.begin(), codes.end(), [](ErrorCode code) {
    return code != ErrorCode{} && code != ErrorCode::timeout;
  });
  if (failed == codes.end()) failed = std::find(codes.begin(), codes.end(), ErrorCode::timeout);
  if (failed == codes.end()) return {};
  const int rank = static_cast<int>(failed - codes.begin());
  // Nobody is out of this group, as `outcome_unknown` would say.
  const bool is_telling = *failed == ErrorCode::system || *failed == ErrorCode::timeout;
  return make_error(is_telling ? *failed : ErrorCode::unreachable,
                    "split: {} could not join its new group{}{}", view.epoch->describe(rank),
                    rank == view.rank ? ": " : "", rank == view.rank ? own->message : "");
}

}  // namespace

Result<Communicator> Communicator::split(int color, int key) {
  return impl_->guarded([&]() -> Result<Communicator> {
    const auto view = impl_->view();
    std::vector<Wish> wishes;
    const auto timeout = impl_->options().call_timeout;
    const auto call = tell_all(*impl_, Wish{color, key}, wishes, timeout);
    if (!call) return call.error();

    const JoinOptions options = options_for(*impl_, *view, wishes, *call);
    // Once a member is lost, the second call is sure to fail, so nobody need wait any longer.
    auto child = CommunicatorImpl::join(options, true, [&] { return impl_->is_outdated(*view); });
    const ErrorCode own = child ? ErrorCode{} : child.error().code;
    Result<Communicator> part =
        child ? Result<Communicator>(Communicator(std::move(*child))) : std::move(child.error());
    std::vector<ErrorCode> codes;
    // A member that still waits for its colour is not late.
    if (const auto agreed = tell_all(*impl_, own, codes, timeout + options.join_timeout); !agreed) {
      if (part) part->abort();
      return agreed.error();
    }
    const auto verdict = verdict_on(codes, *view, part ? nullptr : &part.error());
    if (verdict) return part;
    if (part) part->abort();
    return verdict.error();
  });
}

}  // namespace ferrule
