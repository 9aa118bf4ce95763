// Settings as people type them: in any case, and with stray spaces.
#pragma once

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/environment.h"

namespace ferrule::nccl {

inline std::string lowered(std::string_view typed) {
  std::string text(typed);
  for (char& letter : text) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return text;
}

/// The trimmed items between commas, without the empty ones.
inline std::vector<std::string> items_of(std::string_view list) {
  std::vector<std::string> items;
  while (!list.empty()) {
    const std::size_t end = std::min(list.find(','), list.size());
    if (const auto item = trim(list.substr(0, end)); !item.empty()) items.emplace_back(item);
    list.remove_prefix(std::min(end + 1, list.size()));
  }
  return items;
}

}  // namespace ferrule::nccl
