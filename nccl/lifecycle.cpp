// The exported functions that make and end communicators.
#include <fmt/ranges.h>

#include <set>

#include "nccl/group.h"
#include "nccl/handles.h"
#include "nccl/text.h"

namespace ferrule::nccl {
namespace {

bool blocks(const ncclConfig_t* config, bool by_default) {
  int blocking = NCCL_CONFIG_UNDEF_INT;
  if (config != nullptr) {
    check_initialized(*config, sizeof(ncclConfig_t), "NCCL_CONFIG_INITIALIZER");
    blocking = config->blocking;
    require(blocking == NCCL_CONFIG_UNDEF_INT || blocking == 0 || blocking == 1,
            "`blocking` is {}, and must be 0 or 1", blocking);
  }
  const std::string forced = environment_text("NCCL_COMM_BLOCKING");
  if (forced == "0" || forced == "1") return forced == "1";
  return blocking == NCCL_CONFIG_UNDEF_INT ? by_default : blocking == 1;
}

ncclComm_t& cleared(ncclComm_t* made) {
  hand_out(required(made, "place for the communicator"), nullptr);
  return *made;
}

/// The program has the handle before the call blocks, so that another thread can abort it.
void begin_forming(Group& group, ncclComm_t& made, const std::shared_ptr<Comm>& comm,
                   Comm::Formation formation, const std::shared_ptr<Comm>& parent = nullptr) {
  comm->form(std::move(formation), parent);
  group.add(Arrival{comm, &made, (parent ? parent : comm)->is_blocking});
  hand_out(made, add_handle(comm));
}

void init_rank(Group& group, ncclComm_t& made, int ranks, const ncclUniqueId& id, int rank,
               bool is_blocking, const std::optional<Device>& device = std::nullopt) {
  require(rank >= 0 && rank < ranks, "there is no rank {} among {}", rank, ranks);
  const Invitation invitation = read_unique_id(id);
  if (rank == 0) log(Level::version, "Ferrule {} stands in for NCCL", FERRULE_VERSION);
  const auto comm = std::make_shared<Comm>(device ? *device : Device::current(), is_blocking);
  begin_forming(
      group, made, comm,
      [roster = prepare_to_meet(invitation, rank, ranks), is_fixed = invitation.is_fixed](
          const std::stop_token& stop) { return meet_strangers(roster, is_fixed, stop); });
}

struct Wish {
  int color;
  int key;
};

/// The ranks of one color, by key and then by rank.
std::vector<int> ranks_with(int color, std::span<const Wish> wishes) {
  std::vector<int> members;
  for (int rank = 0; rank < std::ssize(wishes); ++rank) {
    if (wishes[rank].color == color) members.push_back(rank);
  }
  std::ranges::stable_sort(members, {}, [&](int rank) { return wishes[rank].key; });
  return members;
}

/// `Communicator::split` would block this thread, and tie the parts to the parent's master.
void split(Group& group, const std::shared_ptr<Comm>& parent, Wish wish, ncclComm_t& made,
           bool is_blocking) {
  Communicator& communicator = parent->communicator();
  const Roster& roster = parent->roster();
  const std::string occasion = fmt::format("{} color {}", parent->number("split"), wish.color);
  const auto wishes = std::make_shared<std::vector<Wish>>(roster.ranks, wish);
  const auto exchange = std::make_shared<std::list<Flight>>();
  exchange->push_back({wishes,
                       communicator.all_gather({&(*wishes)[roster.rank], sizeof(Wish)},
                                               {wishes->data(), roster.ranks * sizeof(Wish)}),
                       Flight::Kind::split});
  if (wish.color == NCCL_SPLIT_NOCOLOR) {
    parent->keep(std::move(*exchange));
    // The others need this rank for the exchange, and it may exit once the call has ended.
    return group.add_ending([parent] {
      if (!parent->is_blocking) return ncclInProgress;
      parent->await_at_most(0, Flight::Kind::split);
      return ncclSuccess;
    });
  }

  const auto formation = [=](const std::stop_token& stop) {
    const Failure abandoned(ncclInvalidUsage, "a split was aborted before all ranks had called it");
    std::optional<std::stop_callback<std::function<void()>>> on_stop;
    on_stop.emplace(stop, [&] { parent->fail(abandoned); });
    if (const auto outcome = std::move(exchange->front().pending).wait(); !outcome) {
      parent->fail(Failure(outcome.error()));
      throw Failure(outcome.error());
    }
    on_stop.reset();
    Roster part = parent->roster().subset(ranks_with(wish.color, *wishes), occasion);
    // All ranks are on their way by now, so only one that has died since takes long.
    Roster hurried = part;
    hurried.options.connect_timeout = hurried.options.join_timeout = 6 * part.options.peer_timeout;
    return Membership{std::move(part), meet(std::move(hurried), stop).communicator};
  };
  begin_forming(group, made, std::make_shared<Comm>(parent->device, is_blocking), formation,
                parent);
}

std::vector<int> ranks_without(std::span<const int> excluded, const Roster& roster) {
  std::set<int> members;
  for (int rank = 0; rank < roster.ranks; ++rank) members.insert(rank);
  for (const int rank : excluded) {
    require(rank >= 0 && rank < roster.ranks, "there is no rank {} among {}", rank, roster.ranks);
    require(rank != roster.rank, "rank {} is excluded, and must not make this call", rank);
    members.erase(rank);
  }
  return {members.begin(), members.end()};
}

/// It sends nothing through the parent, so it works after any failure there.
void shrink(Group& group, const std::shared_ptr<Comm>& parent, std::span<const int> excluded,
            ncclComm_t& made, bool is_blocking, bool aborts) {
  const Roster& roster = parent->roster();
  const std::vector<int> members = ranks_without(excluded, roster);
  if (aborts) parent->revoke();
  const Roster part =
      roster.subset(members, parent->number(fmt::format("shrink {}", fmt::join(members, " "))));
  begin_forming(
      group, made, std::make_shared<Comm>(parent->device, is_blocking),
      [part](const std::stop_token& stop) { return meet(part, stop); }, parent);
}

void release(std::shared_ptr<Comm> comm) {
  comm.reset();
  stop_unused_masters();
}

}  // namespace
}  // namespace ferrule::nccl

using namespace ferrule::nccl;

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return guarded(__func__, [&] {
    ncclUniqueId& place = required(id, "place for the id");
    place = make_unique_id();
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int ranks, ncclUniqueId id, int rank) {
  return grouped(__func__, [&](Group& group) {
    init_rank(group, cleared(made), ranks, id, rank, blocks(nullptr, true));
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return grouped(__func__, [&](Group& group) {
    ncclComm_t& place = cleared(made);
    init_rank(group, place, ranks, id, rank, blocks(config, true));
  });
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* made, int ranks, int rank, int id_count,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  return grouped(__func__, [&](Group& group) {
    ncclComm_t& place = cleared(made);
    require(id_count >= 1 && id_count <= ranks, "there are {} ids for {} ranks", id_count, ranks);
    // One master serves any number of ranks, and all of them have the ids in the same order.
    init_rank(group, place, ranks, required(ids, "list of ids"), rank, blocks(config, true));
  });
}

ncclResult_t ncclCommInitAll(ncclComm_t* made, int ranks, const int* devices) {
  return grouped(__func__, [&](Group& group) {
    required(made, "place for the communicators");
    require(ranks >= 1, "there are {} devices", ranks);
    std::fill_n(made, ranks, nullptr);
    const ncclUniqueId id = make_unique_id(true);
    for (int rank = 0; rank < ranks; ++rank) {
      const Device device = Device::numbered(devices != nullptr ? devices[rank] : rank);
      init_rank(group, made[rank], ranks, id, rank, true, device);
    }
  });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* made,
                           ncclConfig_t* config) {
  return grouped(__func__, [&](Group& group) {
    const auto parent = find_comm(comm);
    ncclComm_t& place = cleared(made);
    split(group, parent, {color, key}, place, blocks(config, parent->is_blocking));
  });
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int excluded_count, ncclComm_t* made,
                            ncclConfig_t* config, int flags) {
  return grouped(__func__, [&](Group& group) {
    const auto parent = find_comm(comm);
    ncclComm_t& place = cleared(made);
    require(excluded_count > 0, "the count of excluded ranks is {}", excluded_count);
    require(flags == NCCL_SHRINK_DEFAULT || flags == NCCL_SHRINK_ABORT, "the flags {} are unknown",
            flags);
    shrink(group, parent, std::span(&required(excluded, "list of ranks"), excluded_count), place,
           blocks(config, parent->is_blocking), flags == NCCL_SHRINK_ABORT);
  });
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
  return guarded(__func__, [&] {
    require(flags == NCCL_REVOKE_DEFAULT, "the flags {} are unknown", flags);
    if (comm != nullptr) find_comm(comm)->revoke();
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return grouped(__func__, [&](Group& group) {
    if (comm == nullptr) return;
    group.add_ending([found = find_comm(comm)] {
      found->finalize();
      if (!found->is_blocking) return ncclInProgress;
      found->flush();
      return ncclSuccess;
    });
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return grouped(__func__, [&](Group& group) {
    if (comm == nullptr) return;
    group.add_ending([found = find_comm(comm)]() mutable {
      found->close();
      remove_handle(*found);
      release(std::move(found));
      return ncclSuccess;
    });
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return guarded(__func__, [&] {
    if (comm == nullptr) return;
    auto found = find_comm(comm);
    remove_handle(*found);
    // A thread that is inside a call holds the communicator too, and no other can find it now.
    found.use_count() == 1 ? found->abort_gently() : found->abort();
    release(std::move(found));
  });
}
