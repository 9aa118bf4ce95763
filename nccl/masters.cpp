#include "nccl/masters.h"

#include <map>
#include <mutex>
#include <thread>

#include "nccl/failure.h"
#include "nccl/per_process.h"

namespace ferrule::nccl {
namespace {

constexpr std::chrono::seconds longest_farewell(30);

struct Masters {
  struct Entry {
    std::shared_ptr<HostedMaster> hosted;
    bool stays = false;
  };

  std::mutex mutex;
  std::map<std::vector<std::string>, Entry> entries;
};

}  // namespace

std::shared_ptr<HostedMaster> host_master(const std::string& listen, const JoinOptions& options,
                                          Tenure tenure) {
  auto& [mutex, entries] = per_process<Masters>();
  const std::lock_guard lock(mutex);
  const std::vector key{listen, options.secret, options.secret_file, options.backup};
  auto found = entries.find(key);
  if (found == entries.end()) {
    // Only NCCL_COMM_ID leads here without a secret.
    auto started = Master::start({.listen = listen,
                                  .secret = options.secret,
                                  .secret_file = options.secret_file,
                                  .insecure = true,
                                  .backup = options.backup.empty() ? "" : options.backup + ":0"});
    std::shared_ptr<HostedMaster> hosted(new HostedMaster{std::move(started).value()});
    log(Level::info, "a master listens on {}", hosted->master.address());
    found = entries.emplace(key, Masters::Entry{std::move(hosted)}).first;
  }
  if (tenure == Tenure::for_good) found->second.stays = true;
  return found->second.hosted;
}

void stop_unused_masters() {
  auto& [mutex, entries] = per_process<Masters>();
  const std::lock_guard lock(mutex);
  std::erase_if(entries, [](const auto& keyed) {
    const auto& [hosted, stays] = keyed.second;
    return !stays && hosted.use_count() == 1 && hosted->master.peers() == 0;
  });
}

void serve_remaining_ranks() {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point deadline = Clock::now() + longest_farewell;
  auto& [mutex, entries] = per_process<Masters>();
  const std::lock_guard lock(mutex);
  for (const auto& [key, entry] : entries) {
    const Master& master = entry.hosted->master;
    if (!entry.hosted->is_left_behind || master.peers() == 0) continue;
    log(Level::info, "the exit waits for the ranks that still use {}", master.address());
    while (master.peers() > 0 && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }
}

}  // namespace ferrule::nccl
