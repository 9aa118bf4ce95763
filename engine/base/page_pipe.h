// Hands a socket the pages of a payload in place of a copy, by `vmsplice` and `splice`.
//
// The kernel never says when it has let go of such pages. Over loopback and veth they lie in the
// receiver's queue until it reads them, and show whatever was written there in the meantime.
#pragma once

#include <sys/types.h>

#include <optional>
#include <span>

#include "engine/base/descriptor.h"

namespace ferrule {

/// One serves all the sockets of a reactor, since it is empty between calls.
class PagePipe {
 public:
  /// False once the kernel has refused the pipe or its system calls.
  [[nodiscard]] bool works() const { return works_; }
  /// The bytes that the socket took, or minus errno. Empty if these pages cannot be lent. It does
  /// not block, and raises no SIGPIPE.
  std::optional<ssize_t> lend(const Descriptor& socket, std::span<const std::byte> bytes);

 private:
  bool open();

  bool works_ = true;
  Descriptor reading_end_;
  Descriptor writing_end_;
  Descriptor sink_;  // Takes the pages for which the socket had no room.
};

}  // namespace ferrule
