#include "collectives/executor/detaching.h"

#include <map>
#include <tuple>

namespace ferrule {
namespace {

/// For each microsecond of round trip. A core copies that in about half of the time that it saves.
constexpr std::size_t copied_bytes_per_us = 1250;

bool is_attached(const Step& step) {
  return step.kind == Step::Kind::send && step.is_distant && step.left.area != Block::Area::scratch;
}

auto key_of(const Block& block) { return std::tuple(block.area, block.offset, block.count); }

}  // namespace

Schedule detach_distant_sends(Schedule schedule, std::size_t element_bytes) {
  // No schedule sends two different values from one block, so one copy serves all its sends.
  std::map<decltype(key_of({})), Block> copies;
  std::size_t bytes = 0;
  for (const Step& step : schedule.steps) {
    if (is_attached(step) && copies.try_emplace(key_of(step.left)).second) {
      bytes += step.left.count * element_bytes;
    }
  }
  if (copies.empty() || bytes > schedule.longest.round_trip_us * copied_bytes_per_us) {
    return schedule;
  }
  std::vector<Step> steps;
  for (Step step : schedule.steps) {
    if (is_attached(step)) {
      Block& copy = copies[key_of(step.left)];
      if (copy.area == Block::Area::none) {
        copy = {Block::Area::scratch, schedule.scratch_blocks++, step.left.count, step.left.peers};
        steps.push_back({Step::Kind::copy, -1, copy, step.left});
      }
      step.left = copy;
    }
    steps.push_back(step);
  }
  schedule.steps = std::move(steps);
  return schedule;
}

}  // namespace ferrule
