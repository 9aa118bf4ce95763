#include "nccl/meeting.h"

#include <xxhash.h>

#include "nccl/failure.h"
#include "nccl/interfaces.h"
#include "nccl/settings.h"

namespace ferrule::nccl {
namespace {

/// What each rank tells all others when they first meet.
struct Introduction {
  std::int32_t rank = 0;
  std::int32_t ranks = 0;
  Token next_group{};
  std::array<char, 56> offer{};
};

std::vector<Introduction> introduce(Membership& member, const std::stop_token& stop) {
  const Roster& roster = member.roster;
  Communicator& communicator = member.communicator;
  Introduction own{roster.rank, roster.ranks, random_token()};
  if (roster.own_offer) {
    roster.own_offer->master.address().copy(own.offer.data(), own.offer.size() - 1);
  }
  std::vector<Introduction> all(communicator.size());
  const std::stop_callback on_stop(stop, [&] { communicator.abort(); });
  communicator.all_gather({&own, sizeof(own)}, {all.data(), all.size() * sizeof(own)})
      .wait()
      .value();
  return all;
}

/// All ranks see the same introductions, so they all fail alike.
void check_introductions(std::span<const Introduction> all) {
  for (std::size_t place = 0; place < all.size(); ++place) {
    const Introduction& one = all[place];
    if (place > 0 && one.rank == all[place - 1].rank) {
      throw Failure(ncclInvalidUsage, "two ranks were both given the number {}", one.rank);
    }
    if (std::cmp_not_equal(one.ranks, all.size())) {
      throw Failure(ncclInvalidUsage, "rank {} expects {} ranks, and {} have come", one.rank,
                    one.ranks, all.size());
    }
  }
}

}  // namespace

Roster Roster::subset(std::span<const int> members, std::string_view occasion) const {
  Roster part{.options = options,
              .own_offer = own_offer,
              .rank = static_cast<int>(std::ranges::find(members, rank) - members.begin()),
              .ranks = static_cast<int>(members.size())};
  const std::string origin = fmt::format("{} {}", options.group, occasion);
  part.options.group = fmt::format("nccl-{:016x}", XXH3_64bits(origin.data(), origin.size()));
  if (offers.empty()) return part;
  for (const int member : members) part.offers.push_back(offers[member]);
  part.options.master = part.offers.front();
  return part;
}

Roster prepare_to_meet(const Invitation& invitation, int rank, int ranks) {
  Roster roster{.options = invitation.options, .rank = rank, .ranks = ranks};
  const JoinOptions& options = roster.options;
  if (invitation.venue == Venue::outside) return roster;
  if (invitation.venue == Venue::first_rank && rank == 0) {
    if (!has_secret(options)) {
      log(Level::warn, "anyone who can reach {} can join, since FERRULE_SECRET is not set",
          options.master);
    }
    roster.own_offer = host_master(options.master, options, Tenure::for_good);
    return roster;
  }
  const auto named = named_interface();
  const std::string host = named ? named->host : host_toward(options.master);
  roster.own_offer = host_master(host + ":0", options, Tenure::while_used);
  return roster;
}

Membership meet(Roster roster, const std::stop_token& stop) {
  JoinOptions options = roster.options;
  options.min_peers = roster.ranks;
  options.rank_key = roster.rank;
  options.name = fmt::format("NCCL rank {}", roster.rank);
  options.stop = stop;
  return {std::move(roster), Communicator::join(options).value()};
}

Membership meet_strangers(Roster roster, bool is_fixed, const std::stop_token& stop) {
  Membership member = meet(std::move(roster), stop);
  std::vector<Introduction> all = introduce(member, stop);
  check_introductions(all);
  for (Introduction& one : all) {
    one.offer.back() = 0;
    if (member.roster.own_offer) member.roster.offers.emplace_back(one.offer.data());
  }
  if (!is_fixed) return member;
  // The next communicator will ask for a group of the same name, so this one makes way.
  member.communicator.close();
  member.roster.options.group = group_of(all.front().next_group);
  return meet(std::move(member.roster), stop);
}

}  // namespace ferrule::nccl
