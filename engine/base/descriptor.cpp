#include "engine/base/descriptor.h"

#include <unistd.h>

#include "engine/base/fork.h"

namespace ferrule {

Descriptor Descriptor::closed_on_fork(const std::function<int()>& open) {
  // It outlives the barrier, since closing it after an exception takes one too.
  Descriptor opened;
  ForkBarrier barrier;
  opened.number_ = open();
  if (opened) barrier.mark(opened.number_, true);
  return opened;
}

Descriptor::~Descriptor() {
  if (number_ < 0) return;
  ForkBarrier barrier;
  barrier.mark(number_, false);
  ::close(number_);
}

}  // namespace ferrule
