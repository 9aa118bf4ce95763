#include "engine/link/detours.h"

namespace ferrule {

void Detours::open(Connection asking, const std::string& address) {
  detours_.remove_if([](const Detour& detour) { return detour.splice && detour.splice->ended(); });
  const auto detour = detours_.emplace(detours_.end());
  detour->asking = std::move(asking);
  detour->dialer.emplace(
      reactor_, Route{address}, secret_, [this, detour](Result<Connection> asked) {
        if (!asked) return void(detours_.erase(detour));
        detour->asking.write(bytes_of(FrameHeader{.kind = FrameKind::detour}));
        detour->splice =
            std::make_unique<Splice>(reactor_, std::move(detour->asking), std::move(*asked));
      });
}

}  // namespace ferrule
