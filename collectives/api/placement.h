// Checks that a call's buffers lie where their borrows say, before anything touches them.
#pragma once

#include <ferrule/buffer.h>

#include <optional>
#include <string_view>

#include "cuda/runtime.h"

namespace ferrule {

class Placement {
 public:
  /// The borrow has passed `check_borrow`. One of host memory makes no CUDA call.
  Result<void> add(const Borrow& borrow, std::string_view role);

  /// The device of those buffers that are on one.
  [[nodiscard]] std::optional<cuda::Device> device() const { return device_; }

 private:
  std::optional<cuda::Device> device_;
  const std::byte* last_host_ = nullptr;
};

}  // namespace ferrule
