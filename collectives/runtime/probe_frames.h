// Both ends of the frames with which `optimize_ring` measures a link: one sends zeros, and the
// other drops them and says how many came.
#pragma once

#include <array>
#include <vector>

#include "collectives/ring/probe.h"
#include "engine/link/link.h"

namespace ferrule {

class ProbeFrames {
 public:
  /// Comes to `LinkHandler::on_sent` for a probe. No slice has this token.
  static constexpr std::uint64_t token = UINT64_MAX;

  static void send(Link& link, std::size_t bytes) {
    static const std::array<std::byte, probe_frame_bytes> zeros{};
    FrameHeader header{.kind = FrameKind::probe};
    header.length = bytes;
    link.send(header, zeros.data(), token);
  }

  static void echo(Link& link, const FrameHeader& probe) {
    link.send({.kind = FrameKind::probe_echo, .tag = probe.length});
  }

  /// As `LinkHandler::place`. All links share one buffer, since nobody reads it.
  std::byte* place(const FrameHeader& probe) {
    sink_.resize(probe_frame_bytes);
    return probe.length <= sink_.size() ? sink_.data() : nullptr;
  }

  void free_memory() { sink_ = decltype(sink_)(); }

 private:
  std::vector<std::byte> sink_;
};

}  // namespace ferrule
