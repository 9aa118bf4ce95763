// What a run must have exercised, so that it cannot pass by leaving something out.
#pragma once

#include <fmt/format.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace ferrule::soak {

enum class Feature : std::uint8_t {
  tls,
  several_streams,
  several_reactors,
  link_reset,
  quantized_call,
  split,
  resumable_call,
  several_sites,
};

inline constexpr std::array<std::string_view, 8> feature_names{
    "data under TLS",  "several streams",     "several reactors",      "link resets",
    "quantised calls", "calls after a split", "calls that can resume", "several sites"};

/// Counts the times that each feature was seen at work.
class Coverage {
 public:
  void note(Feature feature, std::uint64_t times = 1) {
    counts_[static_cast<std::size_t>(feature)] += times;
  }

  void add(const Coverage& other) {
    for (std::size_t index = 0; index < counts_.size(); ++index) {
      counts_[index] += other.counts_[index];
    }
  }

  /// The names of those never seen, or nothing.
  [[nodiscard]] std::string missing(bool has_secret) const {
    std::string names;
    for (std::size_t index = 0; index < counts_.size(); ++index) {
      if (counts_[index] > 0 || (static_cast<Feature>(index) == Feature::tls && !has_secret)) {
        continue;
      }
      names += fmt::format("{}{}", names.empty() ? "" : ", ", feature_names[index]);
    }
    return names;
  }

  void print() const {
    fmt::print("times seen\n");
    for (std::size_t index = 0; index < counts_.size(); ++index) {
      fmt::print("  {:<24}{:>9}\n", feature_names[index], counts_[index]);
    }
  }

 private:
  std::array<std::uint64_t, feature_names.size()> counts_{};
};

}  // namespace ferrule::soak
