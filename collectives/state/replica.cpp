#include "collectives/state/replica.h"

#include <algorithm>
#include <deque>

#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

/// Small chunks are packed, so that many tensors do not cost many round trips.
std::size_t max_packed_bytes(const Tensors& tensors) { return tensors.chunk_bytes / 4; }
constexpr std::size_t parcels_in_flight = 32;
/// While a peer's state is still whole, it must hash a chunk before a receive may overwrite it.
constexpr std::size_t unhashed_parcels_in_flight = 4;

/// The bytes that a receiver lets one donor have on their way. Few enough that a chunk is still in
/// the cache when it is hashed, unless a link of 200 Gbit/s would carry more in that round trip.
std::size_t window_for(Duration round_trip, const Tensors& tensors) {
  constexpr std::size_t min_chunks = 4;
  constexpr std::chrono::microseconds time_per_chunk{40};
  const auto chunks = static_cast<std::size_t>(round_trip / time_per_chunk);
  return std::clamp(chunks, min_chunks, parcels_in_flight) * tensors.chunk_bytes;
}

/// Which of the entries differ, as wishes.
template <class Entry>
std::vector<std::byte> differences(std::span<const Entry> own, std::span<const Entry> theirs) {
  std::vector<std::byte> differ(own.size());
  for (std::size_t at = 0; at < own.size(); ++at) differ[at] = std::byte{own[at] != theirs[at]};
  return differ;
}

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

Replica::Replica(SyncIo& io, Tensors& tensors, ChunkAccess access, const SyncProgress& progress)
    : io_(io),
      tensors_(tensors),
      access_(access),
      hashes_(tensors, access),
      progress_(io, progress, tensors.chunk_bytes),
      overwritten_(tensors.list.size()) {}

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

std::vector<Hash> Replica::hash_parcel(const Parcel& parcel) const {
  const std::byte* next =
      parcel.in_place ? tensors_.chunks[parcel.chunks[0]].bytes.data() : parcel.memory.data();
  std::vector<Hash> hashes;
  hashes.reserve(parcel.chunks.size());
  for (const std::size_t chunk : parcel.chunks) {
    const std::size_t size = tensors_.chunks[chunk].bytes.size();
    hashes.push_back(simd::hash_of({std::exchange(next, next + size), size}));
  }
  return hashes;
}

// The donor. Whatever fails here also fails at the receiver, which says so in the next round.

void Replica::serve(const Download& download, TimePoint deadline) {
  const std::size_t count = chunks_in(download);
  const bool is_first = download.donors.front() == io_.rank();
  if (download.head_start) {
    const bool was_hashed = hashes_.knows_state();
    if (is_first) {
      const std::vector<std::uint64_t> probes = hashes_.probes(count);
      if (!offer(std::as_bytes(std::span(probes)), download.receiver, deadline)) return;
    }
    if (!grant_wishes(download, is_first, deadline)) return;
    // Hashes that were taken on the way would vouch for a mixture, if the memory changed meanwhile.
    if (!was_hashed) hashes_.check_sample();
  }
  if (is_first && !offer(std::as_bytes(hashes_.first(count)), download.receiver, deadline)) return;
  grant_wishes(download, false, deadline);
}

bool Replica::offer(std::span<const std::byte> description, int receiver, TimePoint deadline) {
  const BorrowGuard guard(io_, access_);
  io_.send(description, receiver, deadline);
  return io_.finish_oldest().has_value();
}

/// False if the receiver is gone or out of time. With `hashing`, it hashes what it sends.
bool Replica::grant_wishes(const Download& download, bool hashing, TimePoint deadline) {
  Wishes wishes(chunks_in(download));
  std::vector<Parcel> parcels;
  const BorrowGuard guard(io_, access_);
  io_.receive(wishes, download.receiver, deadline);
  if (!io_.finish_oldest()) return false;

  parcels = pack(wishes, download.receiver);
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
    if (finished == started) break;
    if (const auto sent = io_.finish_oldest()) {
      bytes_sent_ += parcels[finished].size;
      if (hashing) learn_hashes(parcels[finished]);
    } else if (sent.error().code != ErrorCode::mismatch) {
      failed = true;
    }
    parcels[finished] = {};
  }
  return !failed;
}

/// The parcel has just been sent, so its bytes are likely to be in the cache. A hash that is known
/// stays, since the receiver must find out if the memory has changed since.
void Replica::learn_hashes(const Parcel& parcel) {
  const auto is_known = [this](std::size_t chunk) { return hashes_.knows(chunk); };
  if (std::all_of(parcel.chunks.begin(), parcel.chunks.end(), is_known)) return;
  const std::vector<Hash> hashes = hash_parcel(parcel);
  for (std::size_t index = 0; index < hashes.size(); ++index) {
    if (!is_known(parcel.chunks[index])) hashes_.set(parcel.chunks[index], hashes[index]);
  }
}

// The receiver. Its donors wait for its wishes also after a failure, and are then told "nothing".

Result<void> Replica::fetch(const Download& download, const Claim& winner, TimePoint deadline) {
  const std::uint64_t all_bytes = bytes_in(Wishes(chunks_in(download), std::byte{1}));
  progress_.expect(all_bytes);
  lost_donors_.clear();
  Result<void> outcome;
  if (download.head_start) outcome = fetch_by_probes(download, deadline);
  outcome = fetch_by_hashes(download, winner, std::move(outcome), deadline);
  if (outcome) tensors_.valid = true;
  // After a failure another state may win, of which this peer may have nothing.
  progress_.expect(outcome ? 0 : all_bytes);
  progress_.tell();
  return outcome;
}

Result<void> Replica::fetch_by_probes(const Download& download, TimePoint deadline) {
  std::vector<std::uint64_t> theirs(chunks_in(download));
  const BorrowGuard guard(io_, access_);
  io_.receive(std::as_writable_bytes(std::span(theirs)), download.donors.front(), deadline);
  const std::vector<std::uint64_t> own = hashes_.probes(theirs.size());
  Result<void> outcome = finish_with(download.donors.front());
  const Wishes wanted = differences<std::uint64_t>(own, outcome ? theirs : own);
  progress_.tell();
  std::vector<Parcel> parcels = send_wishes(wanted, download, outcome, deadline);
  if (auto received = receive_all(parcels, {}, false, deadline); outcome)
    outcome = std::move(received);
  return outcome ? access_.finish() : outcome;
}

/// `outcome` is that of the head start.
Result<void> Replica::fetch_by_hashes(const Download& download, const Claim& winner,
                                      Result<void> outcome, TimePoint deadline) {
  std::vector<Hash> manifest(chunks_in(download));
  std::vector<Parcel> parcels;
  const BorrowGuard guard(io_, access_);
  std::span<const Hash> own;
  if (const int first = download.donors.front(); !lost_donors_.contains(first)) {
    io_.receive(std::as_writable_bytes(std::span(manifest)), first, deadline);
    if (outcome) own = hashes_.first(manifest.size());
    if (auto received = finish_with(first); outcome) outcome = std::move(received);
  }
  // A winner that had not hashed its state is the only donor, and these hashes define that state.
  if (outcome && winner.unhashed == 0 &&
      ChunkHashes::of_state(std::span(manifest).first(tensors_.shared_chunks)) != winner.hash) {
    outcome = corrupt(io_.describe(download.donors.front()));
  }
  const Wishes wanted = outcome ? differences<Hash>(own, manifest) : Wishes(manifest.size());
  if (outcome) progress_.expect(bytes_in(wanted));
  if (!download.head_start) progress_.tell();
  parcels = send_wishes(wanted, download, outcome, deadline);
  if (auto received = receive_all(parcels, manifest, download.staged, deadline); outcome) {
    outcome = std::move(received);
  }
  if (!outcome) return outcome;
  for (Parcel& parcel : parcels) unpack(parcel);
  return access_.finish();
}

/// Ends the oldest message. A donor gives up when one of its own fails other than by its size.
Result<void> Replica::finish_with(int donor) {
  Result<void> outcome = io_.finish_oldest();
  if (!outcome && outcome.error().code != ErrorCode::mismatch) lost_donors_.insert(donor);
  return outcome;
}

std::uint64_t Replica::bytes_in(const Wishes& wanted) const {
  std::uint64_t bytes = 0;
  for (std::size_t chunk = 0; chunk < wanted.size(); ++chunk) {
    if (wanted[chunk] != std::byte{0}) bytes += tensors_.chunks[chunk].bytes.size();
  }
  return bytes;
}

/// The wanted chunks, in runs of about a parcel for each donor in turn.
std::vector<Replica::Wishes> Replica::share_out(const Wishes& wanted, std::size_t donors) const {
  std::vector<Wishes> wishes(donors, Wishes(wanted.size()));
  std::size_t donor = 0;
  std::size_t run = 0;
  for (std::size_t chunk = 0; chunk < wanted.size(); ++chunk) {
    if (wanted[chunk] == std::byte{0}) continue;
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

/// Returns the parcels that the donors will send, in the order of their chunks. A donor that does
/// not get its wishes fails `outcome`.
std::vector<Replica::Parcel> Replica::send_wishes(const Wishes& wanted, const Download& download,
                                                  Result<void>& outcome, TimePoint deadline) {
  const std::vector<Wishes> wishes = share_out(wanted, download.donors.size());
  std::vector<Parcel> parcels;
  for (std::size_t index = 0; index < wishes.size(); ++index) {
    for (Parcel& parcel : pack(wishes[index], download.donors[index])) {
      parcels.push_back(std::move(parcel));
    }
  }
  const BorrowGuard guard(io_, access_);
  const TimePoint asked = io_.now();
  for (std::size_t index = 0; index < wishes.size(); ++index) {
    const int donor = download.donors[index];
    if (!lost_donors_.contains(donor)) io_.send(wishes[index], donor, deadline);
  }
  for (const int donor : download.donors) {
    if (lost_donors_.contains(donor)) continue;
    if (auto sent = finish_with(donor); outcome) outcome = std::move(sent);
  }
  window_bytes_ = wishes.size() * window_for(io_.now() - asked, tensors_);
  std::sort(parcels.begin(), parcels.end(),
            [](const Parcel& one, const Parcel& other) { return one.chunks[0] < other.chunks[0]; });
  return parcels;
}

/// Takes every parcel that a living donor sends, also after a failure, so that none is left
/// waiting. A head start has no manifest.
Result<void> Replica::receive_all(std::vector<Parcel>& parcels, std::span<const Hash> manifest,
                                  bool staged, TimePoint deadline) {
  Result<void> outcome;
  std::deque<Parcel*> in_flight;
  std::size_t bytes_in_flight = 0;
  const BorrowGuard guard(io_, access_, staged ? nullptr : &tensors_.valid);
  for (auto next = parcels.begin();;) {
    for (; next != parcels.end() && in_flight.size() < parcels_in_flight; ++next) {
      if (lost_donors_.contains(next->partner)) continue;
      if (bytes_in_flight >= window_bytes_) break;
      // The old hash shows whether a receive that fails has left the state whole.
      const bool needs_old_hash = tensors_.valid && !hashes_.knows(next->chunks[0]);
      if (needs_old_hash && in_flight.size() >= unhashed_parcels_in_flight) break;
      const auto room = make_room(*next, staged);
      if (!room) outcome = room.error();
      if (needs_old_hash && next->in_place) hashes_.of(next->chunks[0]);
      io_.receive(room.value_or(std::span<std::byte>()), next->partner, deadline);
      in_flight.push_back(&*next);
      bytes_in_flight += next->size;
    }
    if (in_flight.empty()) return outcome;
    Parcel& parcel = *in_flight.front();
    in_flight.pop_front();
    bytes_in_flight -= parcel.size;

    Result<void> arrival = take_arrival(parcel, manifest, finish_with(parcel.partner));
    if (!arrival) parcel.memory = {};
    if (!staged) unpack(parcel);
    if (outcome) outcome = std::move(arrival);
  }
}

/// Hashes and counts a parcel whose receive has ended, and fails unless it is intact.
Result<void> Replica::take_arrival(Parcel& parcel, std::span<const Hash> manifest,
                                   Result<void> arrival) {
  // A receive that failed may still have written some of a chunk.
  if (arrival || parcel.in_place) parcel.hashes = hash_parcel(parcel);
  if (parcel.in_place) note_hash(parcel.chunks[0], parcel.hashes[0]);
  if (!arrival) return arrival;
  const bool intact =
      manifest.empty() ||
      std::equal(parcel.chunks.begin(), parcel.chunks.end(), parcel.hashes.begin(),
                 [&](std::size_t chunk, const Hash& hash) { return manifest[chunk] == hash; });
  progress_.count(parcel.size, intact);
  return intact ? Result<void>() : corrupt(io_.describe(parcel.partner));
}

void Replica::unpack(Parcel& parcel) {
  const Memory memory = std::move(parcel.memory);
  if (memory.data() == nullptr) return;
  const std::byte* packed = memory.data();
  const BorrowGuard guard(io_, access_, &tensors_.valid);
  for (std::size_t index = 0; index < parcel.chunks.size(); ++index) {
    const std::size_t chunk = parcel.chunks[index];
    access_.write(tensors_.chunks[chunk], packed);
    packed += tensors_.chunks[chunk].bytes.size();
    note_hash(chunk, parcel.hashes[index]);
  }
  std::ignore = access_.finish();
}

/// A chunk that was overwritten before it was hashed counts as changed, since its probe differed.
void Replica::note_hash(std::size_t chunk, Hash hash) {
  if (!hashes_.set(chunk, hash)) return;
  overwritten_[tensors_.chunks[chunk].tensor] = true;
  tensors_.valid = false;
}

void Replica::report(SyncReport& report) const {
  for (std::size_t tensor = 0; tensor < overwritten_.size(); ++tensor) {
    if (overwritten_[tensor]) report.diverged.push_back(tensors_.list[tensor].name);
  }
  report.bytes_sent = bytes_sent_;
  report.bytes_received = progress_.received();
}

}  // namespace ferrule
