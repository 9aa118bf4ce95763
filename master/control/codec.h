// Messages in the protobuf wire format.
#pragma once

#include <span>
#include <string>

#include "master/control/messages.h"

namespace ferrule {

std::string encode(const Message& message);

/// `type` is the index within `Message`. What this returns keeps to the limits in messages.h, and
/// any epoch in it has valid, distinct members.
Result<Message> decode(std::size_t type, std::span<const std::byte> bytes);

}  // namespace ferrule
