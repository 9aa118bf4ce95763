// Settings as people type them: in any case, and with stray spaces.
#pragma once

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule::nccl {

inline std::string trimmed(std::string_view text) {
  constexpr std::string_view spaces = " \t\r\n";
  const std::size_t first = text.find_first_not_of(spaces);
  if (first == std::string_view::npos) return {};
  return std::string(text.substr(first, text.find_last_not_of(spaces) + 1 - first));
}

inline std::string lowered(std::string text) {
  for (char& letter : text) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return text;
}

/// The trimmed value, which is empty if the variable is not set.
inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return trimmed(value != nullptr ? value : "");
}

/// The trimmed items between commas, without the empty ones.
inline std::vector<std::string> items_of(std::string_view list) {
  std::vector<std::string> items;
  while (!list.empty()) {
    const std::size_t end = std::min(list.find(','), list.size());
    if (auto item = trimmed(list.substr(0, end)); !item.empty()) items.push_back(std::move(item));
    list.remove_prefix(std::min(end + 1, list.size()));
  }
  return items;
}

}  // namespace ferrule::nccl
