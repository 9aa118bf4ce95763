#include "engine/net/frame.h"

#include <algorithm>

#include "engine/base/diagnostics.h"

namespace ferrule {

Result<void> check_header_start(std::span<const std::byte> bytes) {
  if (!bytes.empty() && bytes[0] == tls_alert) {
    return Error{ErrorCode::protocol, "it asks for the run's secret: set FERRULE_SECRET"};
  }
  const FrameHeader expected;
  constexpr std::size_t version_at = offsetof(FrameHeader, version);
  const auto magic = bytes.first(std::min(bytes.size(), version_at));
  if (!std::equal(magic.begin(), magic.end(), bytes_of(expected).begin())) {
    return Error{ErrorCode::protocol, "it does not speak Ferrule's protocol"};
  }
  if (bytes.size() > version_at && bytes[version_at] != std::byte{wire_version}) {
    return make_error(ErrorCode::protocol, "it speaks version {} of the protocol, and we speak {}",
                      std::to_integer<int>(bytes[version_at]), wire_version);
  }
  return {};
}

}  // namespace ferrule
