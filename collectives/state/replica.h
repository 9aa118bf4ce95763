// This peer's copy of the state during one sync, and the way of its chunks from and to other peers.
//
//   first donor   the hashes of all chunks ->                          parcels ->
//   receiver                                 <- what it wants of each
//
// A parcel is one large chunk, which moves straight between tensors on the host, or several small
// ones.
//
// If an end has yet to hash its state, a head start comes first. It is the same exchange with the
// chunks' probes in place of their hashes, and both ends hash those chunks as they move. The
// exchange of hashes then checks what has arrived, and fetches what the probes could not tell
// apart.
#pragma once

#include <set>
#include <vector>

#include "collectives/state/chunk_hashes.h"
#include "collectives/state/progress.h"
#include "collectives/state/sync_io.h"

namespace ferrule {

class Replica {
 public:
  /// Hashes only the sample.
  Replica(SyncIo& io, Tensors& tensors, ChunkAccess access, const SyncProgress& progress);

  [[nodiscard]] ChunkHashes& hashes() { return hashes_; }

  void serve(const Download& download, TimePoint deadline);
  /// Fails with the cause if the state is not the winner's afterwards. Clears `Tensors::valid` if
  /// it is not what it was before either.
  Result<void> fetch(const Download& download, const Claim& winner, TimePoint deadline);

  /// Fills in what was moved.
  void report(SyncReport& report) const;

 private:
  /// One flag for each chunk.
  using Wishes = std::vector<std::byte>;

  struct Parcel {
    int partner = 0;
    std::vector<std::size_t> chunks{};
    std::size_t size = 0;
    bool in_place = false;
    Memory memory{};  ///< Where its chunks lie one after another, unless it moves in place.
    std::vector<Hash> hashes{};  ///< Of its chunks, as they have arrived.
  };

  [[nodiscard]] std::size_t chunks_in(const Download& download) const;
  [[nodiscard]] std::vector<Parcel> pack(const Wishes& wishes, int partner) const;
  [[nodiscard]] Result<std::span<std::byte>> make_room(Parcel& parcel, bool staged) const;
  [[nodiscard]] std::vector<Hash> hash_parcel(const Parcel& parcel) const;

  bool offer(std::span<const std::byte> description, int receiver, TimePoint deadline);
  bool grant_wishes(const Download& download, bool hashing, TimePoint deadline);
  void learn_hashes(const Parcel& parcel);

  Result<void> fetch_by_probes(const Download& download, TimePoint deadline);
  Result<void> fetch_by_hashes(const Download& download, const Claim& winner, Result<void> outcome,
                               TimePoint deadline);
  Result<void> finish_with(int donor);
  [[nodiscard]] std::uint64_t bytes_in(const Wishes& wanted) const;
  [[nodiscard]] std::vector<Wishes> share_out(const Wishes& wanted, std::size_t donors) const;
  std::vector<Parcel> send_wishes(const Wishes& wanted, const Download& download,
                                  Result<void>& outcome, TimePoint deadline);
  Result<void> receive_all(std::vector<Parcel>& parcels, std::span<const Hash> manifest,
                           bool staged, TimePoint deadline);
  Result<void> take_arrival(Parcel& parcel, std::span<const Hash> manifest, Result<void> arrival);
  void unpack(Parcel& parcel);
  void note_hash(std::size_t chunk, Hash hash);

  SyncIo& io_;
  Tensors& tensors_;
  ChunkAccess access_;
  ChunkHashes hashes_;
  DownloadProgress progress_;
  std::vector<bool> overwritten_;  // By tensor.
  std::set<int> lost_donors_;      // Of this download. They send and take no more messages.
  std::uint64_t bytes_sent_ = 0;
  std::size_t window_bytes_ = 0;  // Set by `send_wishes`, from the time that those took.
};

}  // namespace ferrule
