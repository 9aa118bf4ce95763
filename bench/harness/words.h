// Sizes, times and names as people type them. A bad one throws std::invalid_argument.
#pragma once

#include <ferrule/options.h>
#include <fmt/format.h>

#include <cctype>
#include <charconv>
#include <chrono>
#include <cmath>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "bench/harness/case.h"

namespace ferrule::bench {

template <class T>
using Words = std::vector<std::pair<std::string_view, T>>;

/// Lower case, without the spaces, hyphens and underscores that people differ on.
inline std::string fold(std::string_view text) {
  std::string folded;
  for (const unsigned char letter : text) {
    if (letter == ' ' || letter == '-' || letter == '_') continue;
    folded += static_cast<char>(std::tolower(letter));
  }
  return folded;
}

template <class T>
std::string list(const Words<T>& words) {
  std::string text;
  for (const auto& word : words) text.append(text.empty() ? "" : ", ").append(word.first);
  return text;
}

template <class T>
T look_up(const Words<T>& words, std::string_view text, std::string_view kind) {
  for (const auto& word : words) {
    if (fold(word.first) == fold(text)) return word.second;
  }
  throw std::invalid_argument(fmt::format("unknown {} '{}'; use {}", kind, text, list(words)));
}

/// The number at the start of `text` times the unit after it, if that is in [0, 2^48].
inline std::optional<double> parse_quantity(const std::string& text, const Words<double>& units) {
  double number = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), number);
  for (const auto& unit : units) {
    const double value = number * unit.second;
    const bool in_range = parsed.ec == std::errc() && value >= 0 && value <= 0x1p48;
    if (in_range && unit.first == fold(parsed.ptr)) return value;
  }
  return std::nullopt;
}

inline std::size_t parse_size(const std::string& text) {
  const Words<double> units = {{"", 1},         {"b", 1},       {"k", 0x1p10},  {"kb", 0x1p10},
                               {"kib", 0x1p10}, {"m", 0x1p20},  {"mb", 0x1p20}, {"mib", 0x1p20},
                               {"g", 0x1p30},   {"gb", 0x1p30}, {"gib", 0x1p30}};
  if (const auto bytes = parse_quantity(text, units)) return static_cast<std::size_t>(*bytes);
  throw std::invalid_argument(fmt::format("'{}' is not a size such as 4096, 4K or 64MiB", text));
}

inline std::chrono::milliseconds parse_duration(const std::string& text) {
  const auto ms = parse_quantity(text, {{"", 1e3}, {"s", 1e3}, {"ms", 1}, {"min", 6e4}});
  if (ms && *ms >= 1 && *ms <= 1e9) return std::chrono::milliseconds(std::llround(*ms));
  throw std::invalid_argument(fmt::format("'{}' is not a time such as 500ms, 2s or 5min", text));
}

/// Each value of an enumeration up to `last` under its name, and all of them under "all".
template <class Enum>
Words<std::vector<Enum>> each_or_all(Enum last) {
  Words<std::vector<Enum>> words = {{"all", {}}};
  for (int index = 0; index <= static_cast<int>(last); ++index) {
    const auto value = static_cast<Enum>(index);
    words.front().second.push_back(value);
    words.push_back({name_of(value), {value}});
  }
  return words;
}

inline std::vector<DataType> parse_types(const std::string& text) {
  using enum DataType;
  auto words = each_or_all(float64);
  const Words<DataType> aliases = {{"half", float16}, {"float", float32}, {"double", float64},
                                   {"int", int32},    {"f16", float16},   {"bf16", bfloat16},
                                   {"f32", float32},  {"f64", float64}};
  for (const auto& alias : aliases) words.push_back({alias.first, {alias.second}});
  return look_up(words, text, "type");
}

inline std::vector<Op> parse_ops(const std::string& text) {
  auto words = each_or_all(Op::premul_sum);
  words.push_back({"mulsum", {Op::premul_sum}});
  return look_up(words, text, "op");
}

/// Empty for "all".
inline std::optional<int> parse_root(const std::string& text) {
  if (fold(text) == "all") return std::nullopt;
  int root = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), root);
  if (parsed.ec == std::errc() && *parsed.ptr == '\0' && root >= 0) return root;
  throw std::invalid_argument(fmt::format("'{}' is neither a rank nor 'all'", text));
}

inline ZeroCopy parse_zero_copy(const std::string& text) {
  using enum ZeroCopy;
  return look_up<ZeroCopy>({{"auto", automatic}, {"always", always}, {"never", never}}, text,
                           "mode");
}

/// Whether the buffers are on a device.
inline bool parse_device(const std::string& text) {
  return look_up<bool>({{"cpu", false}, {"cuda", true}}, text, "device");
}

inline Codec parse_codec(const std::string& text) {
  auto words = each_or_all(Codec::bf16);
  words.erase(words.begin());
  return look_up(words, text, "codec").front();
}

inline Words<Collective> collective_words() {
  Words<Collective> words;
  for (const Shape& shape : shapes) {
    words.emplace_back(shape.name, static_cast<Collective>(words.size()));
  }
  return words;
}

}  // namespace ferrule::bench
