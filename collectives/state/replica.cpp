#include "collectives/state/replica.h"

#include <algorithm>

#include <deque>

#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

/// Small chunks are packed, so that many tensors do not cost many round trips.
std::size_t max_packed_bytes(const Tensors& tensors) { return tensors.chunk_bytes / 4; }
constexpr std::size_t parcels_in_flight = 32;

Hash hash_of_hashes(std::span<const Hash> hashes) { return simd::hash_of(std::as_bytes(hashes)); }

Error corrupt(const std::string& donor) {
  return make_error(ErrorCode::mismatch, "the data from {} did not match its hash", donor);
}

/// Declared after memory that messages or copies with a device borrow. If an exception is about to
/// free that memory, it ends the borrows first.
class BorrowGuard {
 public:
  /// If that happens, `whole` becomes false: it says that no receive has torn the tensors.
  BorrowGuard(SyncIo& io, const ChunkAccess& access, bool* whole = nullptr)
      : io_(io), access_(access), whole_(whole) {}
  BorrowGuard(const BorrowGuard&) = delete;
  BorrowGuard& operator=(const BorrowGuard&) = delete;
  ~BorrowGuard() {
    if (std::uncaught_exceptions() == exceptions_) return;
    io_.abandon();
    std::ignore = access_.finish();
    if (whole_ != nullptr) *whole_ = false;
  }

 private:
  SyncIo& io_;
  const ChunkAccess& access_;
  bool* whole_;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace

Replica::Replica(SyncIo& io, Tensors& tensors, ChunkAccess access)
    : io_(io), tensors_(tensors), access_(access), overwritten_(tensors.list.size()) {
  hash_chunks(tensors.shared_chunks);
}

void Replica::hash_chunks(std::size_t end) {
  if (hashes_.size() >= end) return;
  access_.append_hashes(std::span(tensors_.chunks).first(end).subspan(hashes_.size()), hashes_);
}

Hash Replica::hash() const {
  return hash_of_hashes(std::span(hashes_).first(tensors_.shared_chunks));
}

std::size_t Replica::chunks_in(const Download& download) const {
  return download.with_own_tensors ? tensors_.chunks.size() : tensors_.shared_chunks;
}

std::vector<Replica::Parcel> Replica::pack(const Wishes& wishes, int partner) const {
  std::vector<Parcel> parcels;
  for (std::size_t chunk = 0; chunk < wishes.size(); ++chunk) {
    if (wishes[chunk] == std::byte{0}) continue;
    const std::size_t size = tensors_.chunks[chunk].bytes.size();
    if (parcels.empty() || parcels.back().size + size > max_packed_bytes(tensors_)) {
      parcels.push_back({partner});
    }
    parcels.back().chunks.push_back(chunk);
    parcels.back().size += size;
  }
  return parcels;
}

Result<std::span<std::byte>> Replica::make_room(Parcel& parcel, bool staged) const {
  const Chunk& first = tensors_.chunks[parcel.chunks[0]];
  parcel.in_place = parcel.chunks.size() == 1 && !staged && !first.on_device;
  if (parcel.in_place) return first.bytes;
  auto memory = Memory::allocate(parcel.size);
  if (!memory) return memory.error();
  parcel.memory = std::move(*memory);
  return parcel.memory.bytes();
}

// The donor. Whatever fails here also fails at the receiver, which says so in the next round.

void Replica::serve(const Download& download, TimePoint deadline) {
  Wishes wishes(chunks_in(download));
  if (download.donors.front() == io_.rank()) {
    hash_chunks(wishes.size());
    io_.send(std::as_bytes(std::span(hashes_).first(wishes.size())), download.receiver, deadline);
    if (!io_.finish_oldest()) return;
  }
  io_.receive(wishes, download.receiver, deadline);
  if (!io_.finish_oldest()) return;

  std::vector<Parcel> parcels = pack(wishes, download.receiver);
  const BorrowGuard guard(io_, access_);
  std::size_t started = 0;
  bool failed = false;
  for (std::size_t finished = 0; finished < parcels.size(); ++finished) {
    for (; !failed && started < std::min(parcels.size(), finished + parcels_in_flight); ++started) {
      Parcel& parcel = parcels[started];
      const auto room = make_room(parcel, false);
      for (std::byte* packed = parcel.memory.data(); const std::size_t chunk : parcel.chunks) {
        if (packed == nullptr) break;
        access_.read(tensors_.chunks[chunk], packed);
        packed += tensors_.chunks[chunk].bytes.size();
      }
      std::ignore = access_.finish();
      // An empty message fails the receive at once, where silence would last until the deadline.
      io_.send(room.value_or(std::span<std::byte>()), download.receiver, deadline);
    }
    if (finished == started) return;
    if (const auto sent = io_.finish_oldest()) {
      bytes_sent_ += parcels[finished].size;
    } else if (sent.error().code != ErrorCode::mismatch) {
      failed = true;
    }
    parcels[finished] = {};
  }
}

// The receiver.

/// The chunks that differ, in runs of about a parcel for each donor in turn.
std::vector<Replica::Wishes> Replica::share_out(std::span<const Hash> manifest,
                                                std::size_t donors) const {
  std::vector<Wishes> wishes(donors, Wishes(manifest.size()));
  std::size_t donor = 0;
  std::size_t run = 0;
  for (std::size_t chunk = 0; chunk < manifest.size(); ++chunk) {
    if (hashes_[chunk] == manifest[chunk]) continue;
    // Only the first donor is known to have these bytes of a tensor that may differ.
    wishes[chunk < tensors_.shared_chunks ? donor : 0][chunk] = std::byte{1};
    run += tensors_.chunks[chunk].bytes.size();
    if (run >= max_packed_bytes(tensors_)) {
      run = 0;
      donor = (donor + 1) % donors;
    }
  }
  return wishes;
}

Result<void> Replica::fetch(const Download& download, Hash winner, TimePoint deadline) {
  std::vector<Hash> manifest(chunks_in(download));
  std::vector<Wishes> wishes;
  std::vector<Parcel> parcels;
  const BorrowGuard guard(io_, access_);
  io_.receive(std::as_writable_bytes(std::span(manifest)), download.donors.front(), deadline);
  hash_chunks(manifest.size());
  Result<void> outcome = io_.finish_oldest();
  if (outcome && hash_of_hashes(std::span(manifest).first(tensors_.shared_chunks)) != winner) {
    outcome = corrupt(io_.describe(download.donors.front()));
  }
  // The other donors wait for an answer even so, and this makes it "nothing".
  if (!outcome) std::copy_n(hashes_.begin(), manifest.size(), manifest.begin());

  wishes = share_out(manifest, download.donors.size());
  for (std::size_t index = 0; index < wishes.size(); ++index) {
    io_.send(wishes[index], download.donors[index], deadline);
    for (Parcel& parcel : pack(wishes[index], download.donors[index])) {
      parcels.push_back(std::move(parcel));
    }
  }
  // A donor that did not get its wishes is gone or out of time, which its parcels will show.
  for (std::size_t index = 0; index < wishes.size(); ++index) std::ignore = io_.finish_oldest();
  if (!outcome) return outcome;

  std::sort(parcels.begin(), parcels.end(),
            [](const Parcel& one, const Parcel& other) { return one.chunks[0] < other.chunks[0]; });
  outcome = receive_all(parcels, manifest, download.staged, deadline);
  if (!outcome) return outcome;
  for (Parcel& parcel : parcels) unpack(parcel, manifest);
  outcome = access_.finish();
  if (outcome) tensors_.valid = true;
  return outcome;
}

/// Takes every parcel that a living donor sends, also after a failure, so that none is left
/// waiting.
Result<void> Replica::receive_all(std::vector<Parcel>& parcels, std::span<const Hash> manifest,
                                  bool staged, TimePoint deadline) {
  Result<void> outcome;
  std::vector<int> failed_donors;
  std::deque<Parcel*> in_flight;
  const BorrowGuard guard(io_, access_, staged ? nullptr : &tensors_.valid);
  for (auto next = parcels.begin();;) {
    for (; next != parcels.end() && in_flight.size() < parcels_in_flight; ++next) {
      if (std::count(failed_donors.begin(), failed_donors.end(), next->partner) > 0) continue;
      const auto room = make_room(*next, staged);
      if (!room) outcome = room.error();
      io_.receive(room.value_or(std::span<std::byte>()), next->partner, deadline);
      in_flight.push_back(&*next);
    }
    if (in_flight.empty()) return outcome;
    Parcel& parcel = *in_flight.front();
    in_flight.pop_front();

    Result<void> arrival = io_.finish_oldest();
    if (arrival) {
      bytes_received_ += parcel.size;
    } else if (arrival.error().code != ErrorCode::mismatch) {
      failed_donors.push_back(parcel.partner);
    }
    // A receive that failed may still have written some of a chunk.
    if (parcel.in_place) {
      note_hash(parcel.chunks[0], simd::hash_of(tensors_.chunks[parcel.chunks[0]].bytes));
    }
    if (arrival && !is_intact(parcel, manifest)) arrival = corrupt(io_.describe(parcel.partner));
    if (!arrival) parcel.memory = {};
    if (!staged) unpack(parcel, manifest);
    if (outcome) outcome = arrival;
  }
}

bool Replica::is_intact(const Parcel& parcel, std::span<const Hash> manifest) const {
  const std::byte* packed = parcel.memory.data();
  if (packed == nullptr) return hashes_[parcel.chunks[0]] == manifest[parcel.chunks[0]];
  return std::all_of(parcel.chunks.begin(), parcel.chunks.end(), [&](std::size_t chunk) {
    const std::size_t size = tensors_.chunks[chunk].bytes.size();
    return simd::hash_of({std::exchange(packed, packed + size), size}) == manifest[chunk];
  });
}

void Replica::unpack(Parcel& parcel, std::span<const Hash> manifest) {
  const Memory memory = std::move(parcel.memory);
  if (memory.data() == nullptr) return;
  const std::byte* packed = memory.data();
  const BorrowGuard guard(io_, access_, &tensors_.valid);
  for (const std::size_t chunk : parcel.chunks) {
    access_.write(tensors_.chunks[chunk], packed);
    packed += tensors_.chunks[chunk].bytes.size();
    note_hash(chunk, manifest[chunk]);
  }
  std::ignore = access_.finish();
}

void Replica::note_hash(std::size_t chunk, Hash hash) {
  if (std::exchange(hashes_[chunk], hash) == hash) return;
  overwritten_[tensors_.chunks[chunk].tensor] = true;
  tensors_.valid = false;
}

void Replica::report(SyncReport& report) const {
  for (std::size_t tensor = 0; tensor < overwritten_.size(); ++tensor) {
    if (overwritten_[tensor]) report.diverged.push_back(tensors_.list[tensor].name);
  }
  report.bytes_sent = bytes_sent_;
  report.bytes_received = bytes_received_;
}

}  // namespace ferrule
