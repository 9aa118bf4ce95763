// The algorithms as FERRULE_ALGO and error messages spell them.
#pragma once

#include <ferrule/options.h>

#include <initializer_list>
#include <string_view>

namespace ferrule {

/// In the order of the enumerators.
inline const std::initializer_list<std::string_view> algorithm_names{
    "auto", "ring", "doubling", "halving", "tree", "direct", "hierarchical"};

inline std::string_view name_of(Algorithm algorithm) {
  return algorithm_names.begin()[static_cast<std::size_t>(algorithm)];
}

}  // namespace ferrule
