// What a `Pending` stands for. The caller's thread fills it in, the reactor has it from submission
// until `complete`, and the caller's thread again once it has seen `done`.
#pragma once

#include <ferrule/pending.h>

#include <array>

#include "collectives/calls/loan.h"
#include "collectives/calls/request.h"
#include "collectives/executor/job.h"
#include "cuda/lease.h"
#include "engine/base/latch.h"
#include "engine/base/recycling.h"

namespace ferrule {

namespace cuda {
class Passage;
}

/// The group as the caller believes it to be.
struct View {
  /// Shares the members of `earlier`, if it has the same ones.
  static std::shared_ptr<const View> of(const EpochPtr& epoch, PeerId self, const View* earlier);

  EpochPtr epoch;
  int rank = 0;
  Members members;

  [[nodiscard]] int size() const { return static_cast<int>(members->size()); }
};

namespace detail {

class CommunicatorImpl;

class Operation;

/// The operations that a reactor has been given, and that have not ended.
struct OpenOperations {
  Operation* unfinished = nullptr;
  /// These have failed with `leaves_on_failure`, and end only at `end_fatal`.
  Operation* fatal = nullptr;
  Deferred on_fatal;

  void end_fatal() noexcept;
};

class Operation : public Borrower {
 public:
  Operation() = default;
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  /// Enters the `unfinished` ones, for as long as it has no outcome. It also keeps itself
  /// alive until it is `done`, whatever becomes of the state machines that have it.
  void enlist(OpenOperations& open, std::shared_ptr<Operation> self) noexcept;
  /// `done` follows once nothing holds its memory. It may be gone when this returns.
  void complete(Result<void> result) noexcept;

  Latch done;
  Result<void> outcome;
  Report report;
  EpochPtr learned;  ///< The epoch that the caller learns of when it waits, if any.
  std::shared_ptr<const View> view;
  std::shared_ptr<const View> ran_in;  ///< Of the last attempt of a collective.
  std::shared_ptr<cuda::Lease> lease;  ///< If the copier moves any of its memory.
  /// Of a stream-ordered call: no byte is touched before the first, and the second lets the stream
  /// go on.
  cuda::Flag loaded;
  cuda::Flag released;
  /// The output of a stand-in: see `CollectiveCall::choose_stand_in`. Once the call has committed,
  /// what is meant for a device is copied from here to `mirrored`.
  std::vector<std::byte, Recycling<std::byte>> mirror;
  std::byte* mirrored = nullptr;

  // Only the caller's thread touches these, and it clears them when it has waited. So the reactor
  // never drops the last reference to the communicator that owns it.
  std::shared_ptr<CommunicatorImpl> impl;
  std::shared_ptr<void> device_use;  ///< A `CommunicatorImpl::DeviceUse`, if it uses a device.
  std::shared_ptr<cuda::Passage> passage;  ///< If it is ordered on a stream.
  TimePoint stream_deadline = never;       ///< By then the stream must have passed such a call.
  std::array<Loan, 4> loans;
  /// It is so small that the caller's thread turns the reactor itself, and saves two wake-ups.
  bool runs_inline = false;
  bool leaves_on_failure = false;

 private:
  friend OpenOperations;

  void on_returned() noexcept override;

  std::shared_ptr<Operation> self_;
  OpenOperations* open_ = nullptr;
  Operation* next_ = nullptr;
  Operation** link_ = nullptr;  // What points to this one in the list.
};

}  // namespace detail

/// Set in the tags of the library's own messages. A user's have 32 bits.
inline constexpr std::uint64_t internal_tag_bit = std::uint64_t{1} << 63;

/// A send or a receive.
struct Transmission final : detail::Operation {
  bool sending = false;
  Borrow data;      ///< Mutable for a receive.
  PeerId peer = 0;  ///< 0 receives from any.
  std::uint64_t tag = 0;
  TimePoint deadline = never;

  /// Completes it with an error that names it.
  void fail(ErrorCode code, std::string_view cause);
};

}  // namespace ferrule
