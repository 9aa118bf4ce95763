#include "collectives/calls/operation.h"

#include "engine/base/diagnostics.h"

namespace ferrule {

std::shared_ptr<const View> View::of(const EpochPtr& epoch, PeerId self, const View* earlier) {
  if (earlier != nullptr && earlier->epoch->roster == epoch->roster) {
    return std::make_shared<const View>(View{epoch, earlier->rank, earlier->members});
  }
  auto members = std::make_shared<std::vector<Peer>>();
  for (const Member& member : epoch->members) {
    members->push_back({member.id, member.name, member.site});
  }
  return std::make_shared<const View>(View{epoch, epoch->rank_of(self), std::move(members)});
}

void detail::Operation::enlist(OpenOperations& open, std::shared_ptr<Operation> self) noexcept {
  self_ = std::move(self);
  open_ = &open;
  link_ = &open.unfinished;
  next_ = std::exchange(open.unfinished, this);
  if (next_ != nullptr) next_->link_ = &next_;
}

void detail::Operation::complete(Result<void> result) noexcept {
  if (link_ != nullptr) *link_ = next_;
  if (next_ != nullptr) next_->link_ = link_;
  outcome = std::move(result);
  const auto is = [&](ErrorCode code) { return outcome.error().code == code; };
  // With the last two codes the peer is out already.
  if (outcome || !leaves_on_failure || open_ == nullptr || is(ErrorCode::invalid_argument) ||
      is(ErrorCode::outcome_unknown) || is(ErrorCode::closed)) {
    return let_go();
  }
  // The peer cannot leave from inside the state machine that has failed the call.
  next_ = std::exchange(open_->fatal, this);
  open_->on_fatal.schedule();
}

void detail::OpenOperations::end_fatal() noexcept {
  while (fatal != nullptr) std::exchange(fatal, fatal->next_)->let_go();
}

void detail::Operation::on_returned() noexcept {
  const std::shared_ptr<Operation> alive = std::move(self_);
  // The stream comes second, so that whoever has seen it go on also finds the outcome. The flag's
  // memory stays for as long as a stream has not passed its call.
  const cuda::Flag stream_may_go_on = released;
  done.set();
  stream_may_go_on.raise();
}

void Transmission::fail(ErrorCode code, std::string_view cause) {
  const int rank = view->epoch->rank_of(peer);
  complete(make_error(code, "{} {} with tag {} in group {}: {}",
                      sending ? "send to" : "receive from",
                      peer == 0 ? "any rank" : view->epoch->describe(rank), tag, view->epoch->group,
                      printable(cause)));
}

}  // namespace ferrule
