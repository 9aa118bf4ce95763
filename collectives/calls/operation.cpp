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

void detail::Operation::enlist(Operation*& first, std::shared_ptr<Operation> self) noexcept {
  self_ = std::move(self);
  link_ = &first;
  next_ = std::exchange(first, this);
  if (next_ != nullptr) next_->link_ = &next_;
}

void detail::Operation::complete(Result<void> result) noexcept {
  if (link_ != nullptr) *link_ = next_;
  if (next_ != nullptr) next_->link_ = link_;
  outcome = std::move(result);
  let_go();
}

void detail::Operation::on_returned() noexcept {
  const std::shared_ptr<Operation> alive = std::move(self_);
  released.raise();
  done.set();
}

void Transmission::fail(ErrorCode code, std::string_view cause) {
  const int rank = view->epoch->rank_of(peer);
  complete(make_error(code, "{} {} with tag {} in group {}: {}",
                      sending ? "send to" : "receive from",
                      peer == 0 ? "any rank" : view->epoch->describe(rank), tag, view->epoch->group,
                      printable(cause)));
}

}  // namespace ferrule
