#include "collectives/api/internals.h"

#include "collectives/api/caller.h"
#include "collectives/runtime/node.h"

namespace ferrule::detail {

void Internals::expire(const Pending& pending) {
  const auto& operation = pending.operation_;
  if (!operation || !operation->caller) return;
  operation->caller->in_node([&](Node& node) { node.expire(*operation); });
}

bool Internals::lacked_verdict(const Communicator& communicator) {
  return communicator.caller_->lacked_verdict();
}

}  // namespace ferrule::detail
