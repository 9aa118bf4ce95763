// Who votes to whom, so that in the end every member knows that all hold a call.
//
// Within a site, knowledge spreads by dissemination: in round r a member votes to the one 2^r ahead
// of it. With several sites, one member of each then votes to those of the others, and passes the
// outcome on at home. So among up to 16 sites, a commit crosses between them once.
#pragma once

#include <cstdint>
#include <vector>

#include "master/control/messages.h"

namespace ferrule {

/// One member's part in the vote on any call of an epoch.
struct Voting {
  /// A member numbers the votes that it waits for from 0. This is a set of such numbers.
  using Votes = std::uint64_t;

  struct Cast {
    Votes after;  ///< It is sent once these have come, and the member holds the call.
    int rank;
    std::uint32_t number;  ///< Among those that the rank waits for.
  };

  static Voting of(const Epoch& epoch, int rank);

  [[nodiscard]] bool awaits(std::uint32_t number) const {
    return number < 64 && (awaited >> number & 1) != 0;
  }

  std::vector<Cast> casts;  ///< Each needs at least the votes that the one before it needs.
  Votes awaited = 0;        ///< Once these have come, all members hold the call.
};

}  // namespace ferrule
