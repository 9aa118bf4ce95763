// A collective operation: the caller's request, in the form that the ledger commits.
#pragma once

#include <array>
#include <functional>
#include <map>

#include "collectives/calls/operation.h"
#include "collectives/protocol/call.h"

namespace ferrule {

class CollectiveCall final : public detail::Operation, public Call {
 public:
  CollectiveCall(Request arguments, Algorithm preferred)
      : request(std::move(arguments)), preferred_(preferred) {}

  Terms prepare(const Epoch& epoch) override;
  void start() override { on_start(*this); }
  [[nodiscard]] std::string_view name() const override { return request.name(); }
  [[nodiscard]] std::string describe() const override;
  [[nodiscard]] std::span<std::byte> result() const override { return bytes_of(work().output); }
  void finish(Result<void> result, const EpochPtr& epoch) override;

  /// An early commit needs a result that is on the host, is the same everywhere, and depends on
  /// every peer. A small call whose own result is not like that runs as another call that has such
  /// a result, and takes its part from it. The request must be valid.
  void choose_stand_in();
  /// What the executor runs: the stand-in, or else the request.
  [[nodiscard]] const Request& work() const { return stand_in_ ? *stand_in_ : request; }
  /// Fills the report in for an attempt, so that a success needs no memory.
  void begin_attempt(const std::shared_ptr<const View>& members, const Plan& plan);

  Request request;
  /// Runs one attempt. Whoever submits the call to a ledger sets it.
  std::function<void(CollectiveCall&)> on_start;
  /// Likewise. It must describe the epoch that `prepare` is given. Null stands for one LAN.
  const Hierarchy* hierarchy = nullptr;

  // Set by `prepare`. The shape lacks the rank and the ring.
  Shape shape;
  Algorithm algorithm = Algorithm::automatic;
  std::uint64_t digest = 0;

  /// The buffers of the calls that ask who waits: how many this peer knows of, and whether it is
  /// without a master. They are reduced by `max`.
  std::array<std::uint32_t, 2> ballot{};
  std::array<std::uint32_t, 2> tally{};
  void fill_ballot(std::uint64_t waiting, bool has_master) {
    ballot = {static_cast<std::uint32_t>(waiting), !has_master};
  }
  [[nodiscard]] bool is_poll() const {
    return request.purpose == Purpose::count_waiting || request.purpose == Purpose::poll_newcomers;
  }

 private:
  [[nodiscard]] bool has_result_already() const;
  void take_own_part();

  Algorithm preferred_;
  std::optional<Request> stand_in_;
  std::map<std::uint64_t, Members> rosters_;  // Those in which it has run, if it resumes.
};

}  // namespace ferrule
