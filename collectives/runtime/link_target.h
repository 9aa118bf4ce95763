// The terms of a link, from what its two ends have told the master.
#pragma once

#include "engine/link/link.h"
#include "master/control/messages.h"

namespace ferrule {

/// Hands it to the master, and calls nothing back.
using SendKnock = std::function<void(const Knock&)>;

/// The abstract Unix socket on which a peer takes shared-memory links.
Address local_address_of(PeerId peer);

/// Where this peer must dial one that has announced that, if it reaches its master at `master`.
std::string address_seen_from_here(const std::string& address, bool beside_master,
                                   const Address& master);

/// The epoch with the addresses that this peer must dial, which reaches its master at `master`.
EpochPtr as_seen_from_here(const EpochPtr& epoch, const Address& master);

/// On which a connection along that way leads to `other`, which is one of its ends.
Route route_along(const Epoch& epoch, const Way& way, int other);

/// From `self` to `other`. `was_relayed` says that their last link needed a third member.
LinkTarget link_target(const Epoch& epoch, int self, int other, std::uint32_t channel,
                       bool was_relayed);

}  // namespace ferrule
