#include "collectives/runtime/device_copies.h"

#include "cuda/copier.h"
#include "engine/loop/reactor.h"

namespace ferrule {

template <auto callback>
Task DeviceCopies::news(std::uint64_t argument) {
  return [this, argument] {
    reactor_.post([this, argument] {
      if (open_fences_ == 0) (callbacks_.*callback)(argument);
    });
  };
}

void DeviceCopies::await_stream(cuda::Lease& lease, std::uint64_t key) {
  copier_ = &lease.copier();
  lease.when_ready(news<&Callbacks::on_stream_ready>(key));
}

void DeviceCopies::copy(cuda::Lease& lease, const cuda::Copy& copy,
                        std::optional<std::uint64_t> token) {
  lease.copy(copy, token ? news<&Callbacks::on_copied>(*token) : Task());
}

void DeviceCopies::end_epoch() {
  if (!needs_fence()) return;
  // It is counted first, so that stale news is dropped even if there is no memory for the fence.
  ++open_fences_;
  std::exchange(copier_, nullptr)->fence([this] {
    reactor_.post([this] {
      --open_fences_;
      callbacks_.on_fence();
    });
  });
}

}  // namespace ferrule
