// One end of a connection that only tests a path, as those of a link check and a trial dial do.
#pragma once

#include "engine/stream/stream.h"

namespace ferrule {

/// Unless it says otherwise, it takes only frames that are small enough to arrive whole.
class TestEnd : public StreamHandler {
 protected:
  ~TestEnd() = default;
  std::byte* place(const FrameHeader&) override { return nullptr; }
  void on_placed(const FrameHeader&) override {}
  void on_sent(std::uint64_t) override {}
};

}  // namespace ferrule
