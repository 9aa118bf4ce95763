#include "collectives/runtime/planner.h"

#include "collectives/calls/digest.h"
#include "collectives/schedules/algorithm_names.h"
#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

/// About 4 MiB.
constexpr std::size_t max_cached_nodes = 16384;
/// Without a socket a slice costs little, and one of this size stays in the core's own cache.
constexpr std::size_t slice_bytes_in_memory = 256 * kib;

}  // namespace

std::vector<FinishedPart> finished_parts(const Resumption& resumption, const Epoch& epoch) {
  std::vector<FinishedPart> finished;
  for (const KeptRange& range : resumption.kept()) {
    finished.push_back({{range.offset, range.count}, epoch.rank_of(range.holder)});
  }
  return finished;
}

Planner::Planner(const Epoch& epoch, int rank, Budget budget)
    : epoch_(epoch), rank_(rank), budget_(budget), reach_(reach_of(epoch)), ring_(epoch.ring()) {}

std::shared_ptr<const Plan> Planner::make_plan(const CollectiveCall& call, const Layout& layout,
                                               std::span<const FinishedPart> finished) const {
  Shape shape = call.shape;
  shape.rank = rank_;
  shape.ring = ring_;
  shape.finished = finished;
  log_debug("{} of {} elements runs as {}", call.name(), call.request.count,
            name_of(call.algorithm));
  const bool in_memory = reach_ == Reach::shared_memory;
  shape.forwards_from_scratch = layout.resumable && !in_memory;
  return std::make_shared<const Plan>(make_schedule(shape, call.algorithm), layout,
                                      in_memory ? slice_bytes_in_memory : max_slot_bytes,
                                      budget_.collective_bytes);
}

std::shared_ptr<const Plan> Planner::plan_for(const CollectiveCall& call) {
  const Layout layout = call.work().layout(call.shape);
  if (call.resumption && !call.resumption->kept().empty()) {
    return make_plan(call, layout, finished_parts(*call.resumption, epoch_));
  }
  std::uint64_t key = digest_of_values(call.digest, layout.output_shift.has_value(), layout.restore,
                                       call.shape.error_feedback, layout.input_on_device,
                                       layout.output_on_device, layout.residual_on_device);
  if (layout.compare_extents) {
    key = digest_of(call.shape.counts, digest_of(call.shape.receive_counts, key));
  }
  if (const auto found = plans_.find(key); found != plans_.end()) return found->second;

  auto plan = make_plan(call, layout, {});
  cached_nodes_ += plan->nodes.size() + 1;
  if (cached_nodes_ > max_cached_nodes) {
    plans_.clear();
    cached_nodes_ = plan->nodes.size();
  }
  return plans_[key] = std::move(plan);
}

}  // namespace ferrule
