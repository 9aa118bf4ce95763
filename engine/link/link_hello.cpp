#include "engine/link/link_hello.h"

#include <xxhash.h>

namespace ferrule {

FrameHeader with_check(FrameHeader hello) {
  HelloTerms terms = HelloTerms::of(hello);
  terms.check = 0;
  hello.wave = std::bit_cast<std::uint32_t>(terms);
  terms.check = XXH3_64bits(&hello, sizeof(hello)) >> (64 - HelloTerms::check_bits);
  hello.wave = std::bit_cast<std::uint32_t>(terms);
  return hello;
}

}  // namespace ferrule
