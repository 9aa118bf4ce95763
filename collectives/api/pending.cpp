#include <ferrule/pending.h>

#include "collectives/api/communicator_impl.h"

namespace ferrule {

Pending::Pending(std::shared_ptr<detail::Operation> operation) : operation_(std::move(operation)) {}

Pending& Pending::operator=(Pending&& other) noexcept {
  Pending taken(std::move(other));
  std::swap(operation_, taken.operation_);
  return *this;
}

Pending::~Pending() {
  if (operation_) (void)std::move(*this).wait();
}

bool Pending::ready() const {
  if (!operation_) return true;
  if (operation_->passage) return detail::has_passed_or_failed(*operation_);
  return operation_->done.is_set() && (!operation_->lease || operation_->lease->quiet());
}

bool Pending::ready_within(std::chrono::milliseconds timeout) const {
  if (!operation_ || !operation_->impl) return true;
  detail::CommunicatorImpl& impl = *operation_->impl;
  const TimePoint deadline = Clock::now() + std::min(timeout, longest_wait);
  return operation_->passage ? impl.stream_order().await(*operation_, deadline)
                             : impl.await(*operation_, deadline);
}

Result<Report> Pending::wait() && {
  const auto operation = std::move(operation_);
  if (!operation) return Error{ErrorCode::invalid_argument, "this operation has been waited for"};
  const std::shared_ptr<detail::CommunicatorImpl> impl = operation->impl;
  return impl ? impl->wait(*operation) : operation->outcome.error();
}

}  // namespace ferrule
