#pragma once

#include <cstddef>

namespace ferrule {

/// The payload of a frame, in the memory of another process of this host.
class RemotePayload {
 public:
  /// Copies it to `place`, and returns how many bytes that wrote. All of them are right. If some
  /// are missing, the frame comes again in another way.
  [[nodiscard]] virtual std::size_t read(std::byte* place) const = 0;

 protected:
  ~RemotePayload() = default;
};

}  // namespace ferrule
