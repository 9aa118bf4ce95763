#include "collectives/runtime/channel_set.h"

#include <algorithm>

namespace ferrule {

template <class Function>
void ChannelSet::on_channel(std::uint32_t index, Function&& task) {
  Channel& channel = *channels_[index];
  if (index == 0) return task(channel);
  reactors_[index]->post([&channel, task = std::forward<Function>(task)] {
    if (!channel.broken()) task(channel);
  });
}

template <class Function>
void ChannelSet::visit_all(const Function& task) const {
  for (std::size_t index = 0; index < channels_.size(); ++index) {
    reactors_[index]->call([&] { task(*channels_[index]); });
  }
}

template <class Callback, class... News>
void ChannelSet::tell(std::uint32_t index, EpochId epoch, const Callback& callback,
                      const News&... news) {
  if (index != 0) {
    reactors_[0]->post([this, epoch, &callback, news...] {
      if (epoch == epoch_) callback(news...);
    });
  } else if (epoch == epoch_) {
    callback(news...);
  }
}

ChannelSet::ChannelSet(std::span<const std::unique_ptr<Reactor>> reactors, Callbacks callbacks)
    : reactors_(reactors),
      callbacks_(std::move(callbacks)),
      channels_(reactors.size()),
      alarms_(reactors.size()) {}

ChannelSet::~ChannelSet() {
  for (std::uint32_t index = 1; index < channels_.size(); ++index) {
    reactors_[index]->call([&] { channels_[index].reset(); });
  }
}

void ChannelSet::open(const ChannelOptions& options) {
  make_channel(0, options);
  for (std::uint32_t index = 1; index < channels_.size(); ++index) {
    if (!reactors_[index]->call([&] { make_channel(index, options); })) throw std::bad_alloc();
  }
}

/// Inside that channel's reactor.
void ChannelSet::make_channel(std::uint32_t index, const ChannelOptions& options) {
  channels_[index] = std::make_unique<Channel>(
      *reactors_[index], index, options,
      Channel::Callbacks{[this, index](EpochId epoch, std::uint64_t key) {
                           tell(index, epoch, callbacks_.on_done, key);
                         },
                         [this, index](EpochId epoch, const ChannelFault& fault) {
                           tell(index, epoch, callbacks_.on_fault, fault);
                         },
                         callbacks_.on_control,
                         [this, index](EpochId epoch, const std::vector<LinkSample>& samples) {
                           tell(index, epoch, callbacks_.on_samples, samples, index);
                         },
                         [this, index](const Knock& knock) {
                           tell(index, knock.epoch, callbacks_.send_knock, knock);
                         }});
  if (index == 0) return;
  alarms_[index].emplace(callbacks_.on_breakdown);
  reactors_[index]->on_failure([this, index](const char*) {
    const bool is_news = !channels_[index]->broken();
    channels_[index]->break_down();
    if (is_news) reactors_[0]->post(*alarms_[index]);
  });
}

void ChannelSet::begin_epoch(const EpochPtr& epoch, int rank) {
  epoch_ = epoch->id;
  in_use_ = std::min(static_cast<std::uint32_t>(channels_.size()), epoch->channels());
  for (std::uint32_t index = 0; index < in_use_; ++index) {
    on_channel(index, [epoch, rank, count = in_use_](Channel& channel) {
      channel.begin_epoch(epoch, rank, count);
    });
  }
}

bool ChannelSet::end_epoch(std::uint64_t first_failed, const Epoch* next) noexcept {
  epoch_ = 0;
  bool whole = !channels_[0] || channels_[0]->end_epoch(first_failed, next);
  for (std::uint32_t index = 1; index < in_use_; ++index) {
    reactors_[index]->call(
        [&] { whole = channels_[index]->end_epoch(first_failed, next) && whole; });
  }
  return whole;
}

void ChannelSet::break_down_first() noexcept {
  if (channels_[0]) channels_[0]->break_down();
}

void ChannelSet::start(const Job& job, std::uint32_t count) {
  for (std::uint32_t index = 0; index < count; ++index) {
    on_channel(index, [job](Channel& channel) { channel.start(job); });
  }
}

void ChannelSet::release(std::uint64_t key, std::uint32_t count) {
  for (std::uint32_t index = 0; index < count; ++index) {
    on_channel(index, [key](Channel& channel) { channel.release(key); });
  }
}

std::vector<Range> ChannelSet::halt(std::uint64_t key) {
  std::vector<Range> finished;
  channels_[0]->halt(key, finished);
  for (std::uint32_t index = 1; index < in_use_; ++index) {
    bool whole = false;
    reactors_[index]->call([&] {
      if (channels_[index]->broken()) return;
      channels_[index]->halt(key, finished);
      whole = true;
    });
    // A report that left out a channel's work would have that work reduced twice.
    if (!whole) throw std::bad_alloc();
  }
  return finished;
}

void ChannelSet::accept(Greeting greeting) {
  const auto shared = std::make_shared<Greeting>(std::move(greeting));
  on_channel(HelloTerms::of(shared->hello).channel,
             [shared](Channel& channel) { channel.links().accept(std::move(*shared)); });
}

void ChannelSet::answer(const Knock& knock) {
  on_channel(knock.channel, [rank = static_cast<int>(knock.rank)](Channel& channel) {
    channel.links().to(rank).on_knock();
  });
}

void ChannelSet::check_links(int patience, Duration interval) {
  for (std::uint32_t index = 0; index < in_use_; ++index) {
    on_channel(index, [=](Channel& channel) { channel.links().check_alive(patience, interval); });
  }
}

std::vector<Flow> ChannelSet::flows() const {
  std::vector<Flow> flows;
  bool whole = true;
  visit_all([&](Channel& channel) {
    try {
      channel.append_flows(flows);
    } catch (const std::bad_alloc&) {
      whole = false;  // That is for the one who asked, and no reason to leave the group.
    }
  });
  if (!whole) throw std::bad_alloc();
  return flows;
}

bool ChannelSet::holds_calls() const {
  bool holds = false;
  visit_all([&](const Channel& channel) { holds = holds || channel.holds_calls(); });
  return holds;
}

void ChannelSet::free_memory() {
  visit_all([](Channel& channel) { channel.free_memory(); });
}

}  // namespace ferrule
