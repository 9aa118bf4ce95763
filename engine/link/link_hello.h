// The first frame on a connection between two peers.
#pragma once

#include <ferrule/flow.h>

#include "engine/net/frame.h"

namespace ferrule {

/// What such a frame keeps in its `wave`.
struct HelloTerms {
  static constexpr int check_bits = 20;

  std::uint32_t channel : 7 = 0;
  std::uint32_t kept : 1 = 0;  ///< It is one more stream for a bundle of an earlier epoch.
  std::uint32_t bundled : 1 = 0;
  std::uint32_t backup : 1 = 0;
  std::uint32_t relayed : 1 = 0;
  std::uint32_t clear : 1 = 0;  ///< TLS ends after this frame.
  std::uint32_t check : check_bits = 0;

  static HelloTerms of(const FrameHeader& hello) { return std::bit_cast<HelloTerms>(hello.wave); }
  [[nodiscard]] Path path() const { return backup ? Path::backup : Path::primary; }
};

/// The hello with its `check` filled in. A corrupt one could tie a stream to the wrong peer or
/// channel, which no checksum of a later frame would show.
FrameHeader with_check(FrameHeader hello);
inline bool is_intact(const FrameHeader& hello) { return with_check(hello).wave == hello.wave; }

}  // namespace ferrule
