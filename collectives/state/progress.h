// Counts what a peer downloads in one sync, and tells `SyncOptions::progress` now and then.
#pragma once

#include <ferrule/state.h>

#include "collectives/state/sync_io.h"

namespace ferrule {

class DownloadProgress {
 public:
  /// `listener` may be empty, and must not throw.
  DownloadProgress(const SyncIo& io, const SyncProgress& listener, std::size_t chunk_bytes)
      : io_(io), listener_(listener), step_bytes_(step_chunks * chunk_bytes) {}

  /// At most that many bytes are still to come.
  void expect(std::uint64_t bytes) { missing_ = bytes; }

  /// A parcel that is not intact is still missing.
  void count(std::uint64_t bytes, bool intact) {
    received_ += bytes;
    if (intact) missing_ -= bytes;
    // Only the end of a download may say that nothing is missing.
    if (!listener_ || missing_ == 0) return;
    if (received_ - told_ >= step_bytes_ || io_.now() - told_at_ >= step_time) tell();
  }

  void tell() {
    if (!listener_) return;
    listener_(received_, received_ + missing_);
    told_ = received_;
    told_at_ = io_.now();
  }

  [[nodiscard]] std::uint64_t received() const { return received_; }

 private:
  // A call for each chunk would slow a fast download if the listener must wait for Python's GIL.
  static constexpr std::size_t step_chunks = 16;
  static constexpr std::chrono::milliseconds step_time{100};

  const SyncIo& io_;
  const SyncProgress& listener_;
  std::uint64_t step_bytes_;
  std::uint64_t received_ = 0;
  std::uint64_t missing_ = 0;
  std::uint64_t told_ = 0;
  TimePoint told_at_;
};

}  // namespace ferrule
