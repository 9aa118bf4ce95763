#include "nccl/comm.h"

#include <algorithm>
#include <future>
#include <utility>

namespace ferrule::nccl {
namespace {

/// Enough for the usual buckets of gradients, so that the first steps need not pin any.
constexpr std::size_t pinned_at_first = std::size_t{64} << 20;
/// An abort gives the others this long to let it go in good order.
constexpr std::chrono::seconds abort_patience(1);

Failure not_ready() {
  return {ncclInvalidArgument,
          "the communicator is still being made; end the group, or wait until "
          "ncclCommGetAsyncError no longer says ncclInProgress"};
}

}  // namespace

void Comm::form(Formation formation, const std::shared_ptr<Comm>& parent) {
  std::shared_ptr<void> parent_is_busy;
  if (parent && !parent->is_blocking) {
    const auto count = [parent](int change) {
      const std::lock_guard lock(parent->mutex_);
      parent->forming_children_ += change;
    };
    count(1);
    parent_is_busy = std::shared_ptr<void>(nullptr, [count](void*) { count(-1); });
  }
  const std::stop_token orphaned = parent ? parent->aborted_.get_token() : std::stop_token();
  former_ =
      std::jthread([this, formation = std::move(formation), orphaned,
                    parent_is_busy = std::move(parent_is_busy)] { run(formation, orphaned); });
}

void Comm::run(const Formation& formation, const std::stop_token& orphaned) noexcept {
  try {
    // This ends before the phase changes, since the program may then abort the parent at once.
    const std::stop_callback on_orphaned(orphaned, [this] { stop_.request_stop(); });
    membership_.emplace(formation(stop_.get_token()));
    on_stop_.emplace(stop_.get_token(), [this] { membership_->communicator.abort(); });
    const auto& [roster, communicator] = *membership_;
    log(Level::info, "rank {} of {} on device {} has joined {} at {}, {}", roster.rank,
        roster.ranks, device.ordinal(), roster.options.group, roster.options.master,
        roster.options.encrypt ? "encrypted" : "with data in the clear");
    const auto pinned = membership_->communicator.reserve_pinned(device.ordinal(), pinned_at_first);
    if (!pinned) log(Level::info, "no memory is pinned yet: {}", pinned.error().message);
  } catch (...) {
    fail(Failure::current());
  }
  const std::lock_guard lock(mutex_);
  phase_ = Phase::open;
  formed_.notify_all();
}

bool Comm::forms_soon() {
  std::unique_lock lock(mutex_);
  const bool has_formed = formed_.wait_for(lock, std::chrono::milliseconds(20),
                                           [this] { return phase_ != Phase::forming; });
  if (failure_) throw Failure(*failure_);
  return has_formed;
}

const Roster& Comm::roster() const {
  const std::lock_guard lock(mutex_);
  if (phase_ == Phase::forming) throw not_ready();
  if (!membership_) throw failure_.value_or(not_ready());
  return membership_->roster;
}

Communicator& Comm::communicator() {
  reap();
  const std::lock_guard lock(mutex_);
  if (failure_) throw Failure(*failure_);
  if (phase_ == Phase::forming || !membership_) throw not_ready();
  if (phase_ != Phase::open) {
    throw Failure(ncclInvalidUsage, "the communicator has been {}",
                  phase_ == Phase::revoked ? "revoked" : "finalized");
  }
  return membership_->communicator;
}

std::string Comm::number(const std::string& occasion) {
  return fmt::format("{} #{}", occasion, ++occasions_[occasion]);
}

void Comm::keep(std::list<Flight> flights) {
  const std::lock_guard lock(mutex_);
  flights_.splice(flights_.end(), flights);
}

/// The lock is held throughout, so that whoever finds a call gone also finds its failure.
void Comm::reap() {
  std::unique_lock lock(mutex_);
  std::optional<Failure> first;
  for (auto flight = flights_.begin(); flight != flights_.end() && !failure_;) {
    if (!flight->pending.ready()) {
      ++flight;
      continue;
    }
    const Result<Report> outcome = std::move(flight->pending).wait();
    flight = flights_.erase(flight);
    if (!outcome && phase_ != Phase::revoked) failure_ = first = Failure(outcome.error());
  }
  lock.unlock();
  if (!first) return;
  stop_.request_stop();
  // Under NCCL the stream would hang, so many programs never ask, and must still be told.
  report("a call has failed, and its output is undefined", *first, Level::none);
}

bool Comm::is_idle() {
  reap();
  const std::lock_guard lock(mutex_);
  return phase_ != Phase::forming && flights_.empty();
}

/// It comes back now and then, since a later call may fail while the oldest waits.
void Comm::await_oldest() {
  std::list<Flight> oldest;
  std::unique_lock lock(mutex_);
  if (flights_.empty()) return;
  oldest.splice(oldest.end(), flights_, flights_.begin());
  lock.unlock();
  std::ignore = oldest.front().pending.ready_within(std::chrono::milliseconds(100));
  lock.lock();
  flights_.splice(flights_.begin(), oldest);
}

void Comm::await_at_most(std::size_t most, Flight::Kind kind) {
  const auto has_room = [&] {
    const std::lock_guard lock(mutex_);
    if (failure_) throw Failure(*failure_);
    return flights_.size() <= most ||
           std::cmp_less_equal(std::ranges::count(flights_, kind, &Flight::kind), most);
  };
  while (!has_room()) {
    // The oldest call may be a receive that only a later send brings about, so it is not awaited.
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    reap();
  }
}

void Comm::flush() {
  for (;; await_oldest()) {
    reap();
    const std::lock_guard lock(mutex_);
    if (failure_) throw Failure(*failure_);
    if (flights_.empty()) return;
  }
}

ncclResult_t Comm::state() {
  reap();
  const std::lock_guard lock(mutex_);
  if (phase_ == Phase::forming) return ncclInProgress;
  if (failure_) return failure_->code();
  if (is_blocking) return ncclSuccess;
  const bool is_flushing = phase_ == Phase::finalized && !flights_.empty();
  const bool is_splitting = std::ranges::count(flights_, Flight::Kind::split, &Flight::kind) > 0;
  return is_flushing || is_splitting || forming_children_ > 0 ? ncclInProgress : ncclSuccess;
}

void Comm::fail(const Failure& failure) noexcept {
  {
    const std::lock_guard lock(mutex_);
    if (failure_ || phase_ == Phase::revoked) return;
    failure_ = failure;
  }
  report("the communicator has failed", failure);
  stop_.request_stop();
}

void Comm::finalize() {
  std::ignore = communicator();
  const std::lock_guard lock(mutex_);
  phase_ = Phase::finalized;
}

void Comm::stop_and_drain() {
  stop_.request_stop();
  std::list<Flight> ended;  // Dropping them waits, so they go after the lock.
  std::unique_lock lock(mutex_);
  formed_.wait(lock, [this] { return phase_ != Phase::forming; });
  ended.swap(flights_);
}

void Comm::revoke() {
  std::ignore = roster();
  {
    const std::lock_guard lock(mutex_);
    phase_ = Phase::revoked;
    failure_.reset();
  }
  stop_and_drain();
}

void Comm::close() {
  try {
    while (!forms_soon()) continue;
    flush();
  } catch (const Failure&) {
    // It was reported when it happened, and is no reason to keep the communicator.
    return stop_and_drain();
  }
  if (stop_.stop_requested() || !membership_) return;
  membership_->communicator.close();
  const auto& offer = membership_->roster.own_offer;
  // The master answers on its own thread, after it has told the others that this rank has left.
  if (offer && offer->master.peers() > 0) offer->is_left_behind = true;
}

void Comm::abort() {
  {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = Failure(ncclInvalidUsage, "the communicator was aborted");
  }
  aborted_.request_stop();
  stop_and_drain();
}

void Comm::abort_gently() {
  if (!is_idle()) return abort();
  const auto leaving = std::async(std::launch::async, [this] { close(); });
  leaving.wait_for(abort_patience);
  abort();
}

void Comm::leave_at_exit() {
  if (is_idle()) {
    close();
  } else {
    stop_.request_stop();
  }
  // It may be pinning memory, which must be over before the driver shuts down.
  former_.join();
}

}  // namespace ferrule::nccl
