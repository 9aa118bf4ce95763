// What the elastic optimisers need in order to bring a joiner up to date in the background.
//
// The joiner subscribes to the *feed* of one member, its *sponsor*. A feed is a topic whose state
// only grows: each revision has all the tensors of the one before, so a joiner that skips revisions
// misses nothing, and downloads each tensor once.
#pragma once

#include <ferrule/communicator.h>
#include <ferrule/publishing.h>

#include <optional>
#include <string>
#include <vector>

namespace ferrule::detail {

struct Feeds {
  /// The topic of the nearest member of that group. Empty if the group has no members. It takes
  /// one of those that have been `tried` only if there is no other.
  static Result<std::string> find_sponsor(const TopicOptions& options, const std::string& group,
                                          const std::vector<std::string>& tried = {});
  /// The topic of this member's feed while it has subscribers, and otherwise empty. It asks nobody.
  static std::string wanted_of(const Communicator& member);

  /// A publisher without tensors, which all but stops sending while that member is in a call.
  static Result<Publisher> open(const Communicator& member, const TopicOptions& options);
  /// Publishes a copy of these tensors together with all the earlier ones, as that state's
  /// revision.
  static Result<void> append(Publisher& feed, const SharedState& more, CudaStream stream);

  /// A subscriber that takes any tensors. It downloads no chunk that `own` has anywhere.
  static Result<Subscriber> follow(const SharedState& own, const TopicOptions& options);

  struct View {
    std::optional<std::uint64_t> revision;  ///< The newest that is whole here.
    bool is_level = false;                  ///< The master knows of none that is newer.
    bool has_publisher = false;
    std::vector<std::pair<std::string, std::size_t>> tensors{};  ///< Their names and bytes.
  };
  /// Waits up to `timeout` for a revision that is newer than the one that it last showed.
  static Result<View> look(Subscriber& follower, std::chrono::milliseconds timeout);
  /// Fills each tensor from the one with its name and size, in the revision that was last shown.
  static Result<void> read(Subscriber& follower, SharedState& some, CudaStream stream);
};

}  // namespace ferrule::detail
