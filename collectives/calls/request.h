// The arguments of a collective call, and what makes them valid.
#pragma once

#include <ferrule/buffer.h>
#include <ferrule/options.h>

#include <span>
#include <string>
#include <vector>

#include "collectives/executor/plan.h"
#include "collectives/protocol/retry_policy.h"

namespace ferrule {

/// The library makes collective calls of its own, which must not match a user's.
enum class Purpose : std::uint8_t {
  user,
  count_waiting,
  poll_newcomers,
  admit,
  welcome,
  split,
  sync,
  survey,
  reorder,
  refuse
};

struct Request {
  Collective collective = Collective::all_reduce;
  Borrow input{};
  BorrowMut output{};
  Op op = Op::sum;
  int root = 0;
  CallOptions options{};
  bool uneven = false;
  std::vector<std::size_t> counts{};
  std::vector<std::size_t> receive_counts{};
  Purpose purpose = Purpose::user;

  /// Checks the arguments for this rank of that many, clears the buffers that it does not use,
  /// and sets the two fields below. Nothing else here may be used after it has failed, but `name`.
  Result<void> validate(int rank, int peers);
  DataType type = DataType::uint8;
  std::size_t count = 0;  ///< As in `Shape`.

  [[nodiscard]] std::string_view name() const;
  [[nodiscard]] bool has_root() const;
  [[nodiscard]] bool reduces() const;
  /// Whether a buffer has one part for each rank.
  [[nodiscard]] bool has_parts() const;
  [[nodiscard]] bool in_place() const;
  /// Whether it has a codec or `top_k`.
  [[nodiscard]] bool is_encoded() const;
  [[nodiscard]] simd::Sparsity sparsity() const;
  /// In the buffer that has a part for each rank, in elements.
  [[nodiscard]] std::size_t start_of_part(int rank) const;
  /// See `Terms::early`. Other calls can have a stand-in that does.
  [[nodiscard]] bool commits_early() const;
  /// Whether it goes on from where it was. A call that commits early is so small that it keeps a
  /// copy instead, and starts again.
  [[nodiscard]] bool resumes() const;
  /// Whether it overwrites its input on any rank that calls it in place. Only the root of a
  /// broadcast has an input.
  [[nodiscard]] bool overwrites_input() const;
  [[nodiscard]] RetryPolicy retry_policy(const Epoch* believed) const;
  [[nodiscard]] Layout layout(const Shape& shape) const;
};

bool overlap(std::span<const std::byte> one, std::span<const std::byte> other);

/// Refuses a null pointer, an unknown type or kind of memory, and a size that no memory has.
Result<void> check_borrow(const Borrow& borrow, std::string_view role);

inline Borrow as_borrow(const BorrowMut& borrow) {
  return {borrow.data, borrow.count, borrow.type, borrow.memory};
}

inline bool is_on_device(const Borrow& borrow) {
  return borrow.memory == MemoryKind::device && borrow.count > 0;
}

inline std::span<const std::byte> bytes_of(const Borrow& borrow) {
  return {static_cast<const std::byte*>(borrow.data), borrow.count * size_of(borrow.type)};
}

inline std::span<std::byte> bytes_of(const BorrowMut& borrow) {
  return {static_cast<std::byte*>(borrow.data), borrow.count * size_of(borrow.type)};
}

}  // namespace ferrule
