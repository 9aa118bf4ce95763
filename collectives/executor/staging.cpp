#include "collectives/executor/staging.h"

#include <map>

namespace ferrule {
namespace {

using Area = Block::Area;
using Kind = Step::Kind;

class Stager {
 public:
  Stager(const Schedule& schedule, const Layout& layout)
      : layout_(layout),
        staged_{{}, schedule.scratch_blocks, schedule.width, schedule.longest, schedule.count} {}

  void add(Step step) {
    step.left = read(step.left);
    step.right = read(step.right);
    const Block residual = std::exchange(step.residual, read(step.residual));
    if (layout_.on_device(residual.area)) twins_[layout_.locate(residual)].written = residual;
    if (layout_.on_device(step.target.area)) {
      Twin& twin = twins_[layout_.locate(step.target)];
      twin.written = step.target;
      if (step.kind == Kind::copy && step.left.area == Area::scratch &&
          step.left.form == step.target.form) {
        twin.value = step.left;
        return;
      }
      twin.value = step.target = scratch_for(step.target);
    }
    staged_.steps.push_back(step);
  }

  Schedule finish() && {
    for (const auto& [location, twin] : twins_) {
      if (twin.written.area == Area::none) continue;
      if (!twin.loaded && layout_.must_restore(location)) load(twin.written);
      staged_.steps.push_back({Kind::store, -1, twin.written, twin.value});
    }
    return std::move(staged_);
  }

 private:
  /// What stands for a block of device memory.
  struct Twin {
    Block value;
    Block written;
    bool loaded = false;
  };

  Block scratch_for(const Block& block) {
    return {Area::scratch, staged_.scratch_blocks++, block.count, block.peers, block.form};
  }

  Block load(const Block& block) {
    staged_.steps.push_back({Kind::load, -1, scratch_for(block), block});
    return staged_.steps.back().target;
  }

  Block read(const Block& block) {
    if (!layout_.on_device(block.area)) return block;
    Twin& twin = twins_[layout_.locate(block)];
    if (twin.value.area == Area::none) twin = {load(block), {}, true};
    return {Area::scratch, twin.value.offset, block.count, block.peers, block.form};
  }

  const Layout& layout_;
  Schedule staged_;
  std::map<Location, Twin> twins_;
};

}  // namespace

Schedule stage_device_blocks(const Schedule& schedule, const Layout& layout) {
  Stager stager(schedule, layout);
  for (const Step& step : schedule.steps) {
    if (!layout.is_idle(step)) stager.add(step);
  }
  return std::move(stager).finish();
}

}  // namespace ferrule
