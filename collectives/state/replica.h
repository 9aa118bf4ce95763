// This peer's copy of the state during one sync: the hashes of its chunks, and their way from and
// to other peers.
//
//   first donor   the hashes of all chunks ->                          parcels ->
//   receiver                                 <- what it wants of each
//
// A parcel is one large chunk, which moves straight between tensors on the host, or several small
// ones.
#pragma once

#include <vector>

#include "collectives/state/chunk_access.h"
#include "collectives/state/sync_io.h"
#include "collectives/state/tensors.h"

namespace ferrule {

class Replica {
 public:
  /// Hashes the tensors that may not differ.
  Replica(SyncIo& io, Tensors& tensors, ChunkAccess access);

  [[nodiscard]] Hash hash() const;

  void serve(const Download& download, TimePoint deadline);
  /// Fails with the cause if the state is not the winner's afterwards. Clears `Tensors::valid` if
  /// it is not what it was before either.
  Result<void> fetch(const Download& download, Hash winner, TimePoint deadline);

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
  };

  void hash_chunks(std::size_t end);
  [[nodiscard]] std::size_t chunks_in(const Download& download) const;
  [[nodiscard]] std::vector<Parcel> pack(const Wishes& wishes, int partner) const;
  [[nodiscard]] std::vector<Wishes> share_out(std::span<const Hash> manifest,
                                              std::size_t donors) const;
  [[nodiscard]] Result<std::span<std::byte>> make_room(Parcel& parcel, bool staged) const;
  Result<void> receive_all(std::vector<Parcel>& parcels, std::span<const Hash> manifest,
                           bool staged, TimePoint deadline);
  [[nodiscard]] bool is_intact(const Parcel& parcel, std::span<const Hash> manifest) const;
  void unpack(Parcel& parcel, std::span<const Hash> manifest);
  void note_hash(std::size_t chunk, Hash hash);

  SyncIo& io_;
  Tensors& tensors_;
  ChunkAccess access_;
  std::vector<Hash> hashes_;
  std::vector<bool> overwritten_;  // By tensor.
  std::uint64_t bytes_sent_ = 0;
  std::uint64_t bytes_received_ = 0;
};

}  // namespace ferrule
