#include "collectives/runtime/call_runner.h"

#include <algorithm>

#include "collectives/calls/digest.h"
#include "collectives/calls/epoch_hierarchy.h"

namespace ferrule {
namespace {

/// How often to look whether the last attempt of a call has been undone.
constexpr Duration restore_interval = std::chrono::milliseconds(1);

}  // namespace

CallRunner::CallRunner(Reactor& reactor, ChannelSet& channels)
    : channels_(channels), timer_(reactor, [this] { start_waiting_jobs(); }) {}

void CallRunner::begin_epoch(std::shared_ptr<const View> view) {
  view_ = std::move(view);
  const Epoch& epoch = *view_->epoch;
  hierarchy_ = hierarchy_of(epoch);
  planner_.emplace(epoch, view_->rank, Budget::of(epoch.max_in_flight_bytes(), channels_.in_use()));
}

void CallRunner::end_epoch() noexcept {
  drop_waiting_jobs();
  planner_.reset();
}

void CallRunner::drop_waiting_jobs() noexcept {
  timer_.cancel();
  while (!waiting_jobs_.empty()) waiting_jobs_.pop();
}

std::vector<Range> CallRunner::halt(std::uint64_t call) {
  drop_waiting_jobs();
  return channels_.halt(call);
}

void CallRunner::start(CollectiveCall& call) {
  const Request& request = call.work();
  Job job{.key = call.number,
          .digest = call.digest,
          .plan = planner_->plan_for(call),
          .input = bytes_of(request.input).data(),
          .output = bytes_of(request.output).data(),
          .residual = bytes_of(request.options.quantize.residual).data(),
          .op = request.op,
          .scale = request.options.scale,
          .factor =
              request.options.factor.count > 0 ? bytes_of(request.options.factor).data() : nullptr,
          .peers = static_cast<std::uint32_t>(call.shape.peers),
          .load_lease = call.lease,
          .store_lease = call.lease,
          .gates = {call.loaded},
          .borrower = &call,
          .resumption = call.resumption ? &*call.resumption : nullptr};
  if (request.options.quantize.rounding == Rounding::stochastic) {
    job.noise = static_cast<std::uint32_t>(digest_of_values(call.number, view_->rank));
  }
  call.begin_attempt(view_, *job.plan);
  if (waiting_jobs_.empty() && !call.is_held()) return share_out(job);
  waiting_jobs_.push(std::move(job));
  timer_.fire_by(Clock::now() + restore_interval);
}

void CallRunner::start_waiting_jobs() {
  while (!waiting_jobs_.empty() && !waiting_jobs_.front().borrower->is_held()) {
    share_out(waiting_jobs_.pop());
  }
  if (!waiting_jobs_.empty()) timer_.fire_by(Clock::now() + restore_interval);
}

void CallRunner::share_out(const Job& job) {
  const std::uint32_t count = std::min(channels_.in_use(), job.plan->waves);
  progress_[job.key % call_window] = {count, count};
  channels_.start(job, count);
}

}  // namespace ferrule
