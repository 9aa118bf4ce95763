#include <poll.h>
#include <sys/epoll.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <unordered_map>

#include "engine/base/descriptor.h"
#include "engine/base/diagnostics.h"
#include "engine/loop/backend.h"

namespace ferrule {
namespace {

static_assert(EPOLLIN == POLLIN && EPOLLOUT == POLLOUT && EPOLLERR == POLLERR &&
              EPOLLHUP == POLLHUP);

class EpollBackend final : public Backend {
 public:
  explicit EpollBackend(Descriptor epoll) : epoll_(std::move(epoll)) {}

  void watch(std::uint64_t watch, int descriptor, unsigned events) override {
    // epoll reports a hang-up whatever the mask, so a watch that wants nothing must leave the set.
    if (events == 0) return forget(watch);
    const bool added = descriptors_.try_emplace(watch, descriptor).second;
    epoll_event event{events, {.u64 = watch}};
    if (::epoll_ctl(epoll_.get(), added ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, descriptor, &event) != 0) {
      // The kernel is out of memory or of watches, and the socket would never be served.
      const int cause = errno;
      if (added) descriptors_.erase(watch);
      throw std::system_error(cause, std::generic_category(), "epoll_ctl");
    }
  }

  void forget(std::uint64_t watch) override {
    const auto found = descriptors_.find(watch);
    if (found == descriptors_.end()) return;
    ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, found->second, nullptr);
    descriptors_.erase(found);
  }

  void prepare() override {}

  void wait(Duration timeout) override {
    const auto timeout_ms = std::chrono::ceil<std::chrono::milliseconds>(timeout).count();
    count_ = ::epoll_wait(epoll_.get(), events_.data(), static_cast<int>(events_.size()),
                          static_cast<int>(timeout_ms));
  }

  void collect(std::vector<Readiness>& ready) override {
    for (int index = 0; index < count_; ++index) {
      ready.push_back({events_[index].data.u64, events_[index].events});
    }
  }

  Offload* offload() override { return nullptr; }

 private:
  Descriptor epoll_;
  std::unordered_map<std::uint64_t, int> descriptors_;
  std::array<epoll_event, 256> events_{};
  int count_ = 0;
};

}  // namespace

Result<std::unique_ptr<Backend>> make_epoll_backend() {
  Descriptor epoll(::epoll_create1(EPOLL_CLOEXEC));
  if (!epoll) return system_error("epoll_create1", errno);
  return std::make_unique<EpollBackend>(std::move(epoll));
}

}  // namespace ferrule
