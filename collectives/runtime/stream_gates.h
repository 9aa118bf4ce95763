// Watches the flags by which streams say that they have come to a stream-ordered call.
//
// A device cannot wake a thread without a CUDA call, so the reactor looks at the flags: all the
// time just after one may have become due, and less often the longer it has waited.
#pragma once

#include <functional>
#include <vector>

#include "cuda/flag.h"
#include "engine/loop/events.h"

namespace ferrule {

class StreamGates {
 public:
  /// `on_open` is called from the reactor, and never from inside `add`.
  StreamGates(Reactor& reactor, std::function<void(std::uint64_t key)> on_open)
      : on_open_(std::move(on_open)), timer_(reactor, [this] { look(); }) {}

  /// The flag's memory stays until it is raised, or until `clear`.
  void add(cuda::Flag flag, std::uint64_t key);
  /// A call has ended, so the next one on its stream is about to begin.
  void expect_soon();
  void clear();

 private:
  struct Gate {
    cuda::Flag flag;
    std::uint64_t key;
  };

  void look();

  std::function<void(std::uint64_t key)> on_open_;
  std::vector<Gate> closed_;
  TimePoint last_news_;
  Timer timer_;
};

}  // namespace ferrule
