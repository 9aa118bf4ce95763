#include "master/relay_service.h"

#include "engine/link/link_hello.h"

namespace ferrule {

RelayService::RelayService(std::unique_ptr<Reactor> reactor) : reactor_(std::move(reactor)) {
  const bool began = reactor_->call([this] {
    relay_.emplace(*reactor_);
    // The peers take that for a failed link, and dial again.
    reactor_->on_failure([this](const char*) { relay_->close_all(); });
  });
  if (!began) throw std::bad_alloc();
}

RelayService::~RelayService() {
  reactor_->call([this] {
    reactor_->on_failure(nullptr);
    relay_.reset();
  });
}

void RelayService::serve(std::set<std::uint64_t> epochs) {
  if (epochs == epochs_) return;
  reactor_->post([this, epochs] {
    relay_->close_epochs([&](std::uint64_t epoch) { return !epochs.contains(epoch); });
  });
  epochs_ = std::move(epochs);
}

void RelayService::take(Greeting request) {
  if (!is_intact(request.hello) || !epochs_.contains(request.hello.call)) return;
  reactor_->post([this, shared = std::make_shared<Greeting>(std::move(request))] {
    relay_->meet(std::move(*shared));
  });
}

}  // namespace ferrule
