#include <sys/mman.h>

#include <algorithm>

#include "collectives/api/publisher_impl.h"

namespace ferrule {
namespace detail {

using publishing::BlockPtr;
using publishing::FollowerNode;
using publishing::Snapshot;

namespace {

Memory allocate_draft(std::size_t size) {
  Memory draft = publishing::allocate_or_throw(size);
  // After a fork, as by a data loader, the next `publish` would have to copy every page twice.
  if (size >= huge_page_bytes) ::madvise(draft.data(), size, MADV_DONTFORK);
  return draft;
}

}  // namespace

Result<std::unique_ptr<PublisherImpl>> PublisherImpl::open(const Tensors* tensors,
                                                           const TopicOptions& options) {
  auto resolved = resolve_topic_options(options);
  if (!resolved) return resolved.error();
  std::unique_ptr<PublisherImpl> impl(new PublisherImpl(std::move(*resolved)));
  if (const auto valid = impl->check(tensors, nullptr); !valid) return valid.error();
  auto layout = publishing::Layout::create(publishing::fields_of(*tensors));
  if (!layout) return layout.error();
  impl->layout_ = *layout;
  for (const publishing::Field& field : impl->layout_->fields) impl->draft_bytes_ += field.bytes();

  // Fresh pages would cost the first `publish` more than the copy does.
  impl->spares_.reserve(2);
  std::ranges::fill(impl->spares_.emplace_back(allocate_draft(impl->draft_bytes_)).bytes(),
                    std::byte{0});
  auto sealer = start_thread([raw = impl.get()] { raw->seal_drafts(); });
  if (!sealer) return sealer.error();
  impl->sealer_ = std::move(*sealer);

  const auto started = impl->start([&](publishing::FollowerIo& io) {
    auto publication = std::make_unique<publishing::Publication>(io, options.shard, options.shards);
    impl->publication_ = publication.get();
    return publication;
  });
  if (!started) return started.error();
  return impl;
}

Result<void> PublisherImpl::publish(const Tensors* tensors, CudaStream stream) {
  const std::lock_guard copying(copying_);
  if (auto valid = check(tensors, layout_.get()); !valid) return valid;
  if (!tensors->valid) return invalid("the state is not valid, but a mixture of two");
  std::optional<Memory> memory;
  auto copied = copier_.read(*tensors, stream, [&] { return memory.emplace(take_draft()).data(); });
  const std::lock_guard lock(mutex_);
  if (!copied) {
    if (memory) spares_.push_back(std::move(*memory));
    return copied;
  }
  (sealing_ ? next_ : sealing_) = Draft{std::move(*memory), tensors->revision};
  changed_.notify_all();
  return {};
}

Memory PublisherImpl::take_draft() {
  std::unique_lock lock(mutex_);
  if (!spares_.empty()) {
    Memory spare = std::move(spares_.back());
    spares_.pop_back();
    return spare;
  }
  if (next_) return std::move(std::exchange(next_, std::nullopt)->memory);
  lock.unlock();
  return allocate_draft(draft_bytes_);
}

void PublisherImpl::seal_drafts() {
  prepare_to_throw();
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return sealing_ || failure_; });
    if (failure_) return;
    lock.unlock();
    try {
      seal(*sealing_);
    } catch (const std::bad_alloc&) {
      return fail(out_of_memory(ErrorCode::system));
    }
    lock.lock();
    spares_.push_back(std::move(sealing_->memory));
    sealing_ = std::exchange(next_, std::nullopt);
    changed_.notify_all();
  }
}

void PublisherImpl::seal(const Draft& draft) {
  std::vector<BlockPtr> blocks;
  blocks.reserve(layout_->chunks.size());
  std::span<const std::byte> rest = draft.memory.bytes();
  for (std::size_t index = 0; index < layout_->chunks.size(); ++index) {
    if (stopped_.stop_requested()) return;
    const std::size_t size = layout_->chunks[index].size;
    blocks.push_back(publishing::Block::after(newest_ ? newest_->blocks[index] : nullptr,
                                              rest.first(size), layout_->width_of(index)));
    rest = rest.subspan(size);
  }
  release(Snapshot::of(layout_, std::move(blocks)), draft.revision);
}

void PublisherImpl::release(publishing::SnapshotPtr snapshot, std::uint64_t revision) {
  using namespace std::chrono;
  newest_ = std::move(snapshot);
  const auto stamp = floor<microseconds>(system_clock::now().time_since_epoch());
  in_node([&](FollowerNode& node) {
    publication_->add(newest_, revision, std::max<std::int64_t>(stamp.count(), 0));
    node.follow_up();
    const std::lock_guard lock(mutex_);
    is_handed_over_ = false;
  });
}

Result<void> PublisherImpl::append(const Tensors* tensors, CudaStream stream) {
  const std::lock_guard copying(copying_);
  if (auto valid = check(tensors, nullptr); !valid) return valid;
  const auto added = publishing::Layout::create(publishing::fields_of(*tensors));
  if (!added) return added.error();
  std::vector fields = (newest_ ? newest_->manifest.layout : layout_)->fields;
  for (const publishing::Field& field : fields) {
    if (std::ranges::binary_search((*added)->fields, field.name, {}, &publishing::Field::name)) {
      return invalid("the feed already has a tensor \"{}\"", field.name);
    }
  }
  fields.insert(fields.end(), (*added)->fields.begin(), (*added)->fields.end());
  const auto layout = publishing::Layout::create(std::move(fields));
  if (!layout) return layout.error();
  auto blocks = copier_.read(*tensors, stream, **added);
  if (!blocks) return blocks.error();
  if (newest_) blocks->insert(blocks->begin(), newest_->blocks.begin(), newest_->blocks.end());
  release(Snapshot::of(*layout, std::move(*blocks)), tensors->revision);
  return {};
}

void PublisherImpl::give_way_to(const std::shared_ptr<const std::atomic<bool>>& flag) {
  in_node([&](FollowerNode& node) { node.wires().give_way_to(flag); });
}

bool PublisherImpl::take_news(const FollowerNode& node) {
  subscribers_ = node.failure() ? 0 : publication_->subscribers();
  const bool is_done = publication_->is_handed_over() || (!node.has_master() && subscribers_ == 0);
  return std::exchange(is_handed_over_, is_done) != is_done;
}

void PublisherImpl::await_hand_over() {
  std::unique_lock copying(copying_);  // A `publish` on another thread may hold the last draft.
  std::unique_lock lock(mutex_);
  copying.unlock();
  if (!await(lock, never, [this] { return !sealing_; })) return;
  const Duration step = Duration(options_.peer_timeout) / 16;
  std::uint64_t sent = traffic.sent.get();
  for (TimePoint progressed = Clock::now(); Clock::now() < progressed + options_.peer_timeout;) {
    const TimePoint deadline = Clock::now() + step;
    if (await(lock, deadline, [this] { return is_handed_over_; }) || Clock::now() < deadline)
      return;
    if (traffic.sent.get() == sent) continue;
    sent = traffic.sent.get();
    progressed = deadline;
  }
}

void PublisherImpl::abort() noexcept {
  stop();
  const std::lock_guard copying(copying_);
  if (sealer_.joinable()) sealer_.join();
  newest_.reset();
  const std::lock_guard lock(mutex_);
  sealing_.reset();
  next_.reset();
  spares_.clear();
  subscribers_ = 0;
}

}  // namespace detail

Result<Publisher> Publisher::open(const SharedState& state, const TopicOptions& options) {
  return detail::as_call("open", [&]() -> Result<Publisher> {
    auto impl = detail::PublisherImpl::open(state.tensors_.get(), options);
    if (!impl) return impl.error();
    return Publisher(std::move(*impl));
  });
}

Publisher::Publisher(std::unique_ptr<detail::PublisherImpl> impl) : impl_(std::move(impl)) {}
Publisher::Publisher(Publisher&& other) noexcept = default;
Publisher::~Publisher() { detail::drop(std::move(impl_)); }

Publisher& Publisher::operator=(Publisher&& other) noexcept {
  detail::drop(std::exchange(impl_, std::move(other.impl_)));
  return *this;
}

Result<void> Publisher::publish(const SharedState& state, const PublishOptions& options) {
  return detail::as_call("publish", [&] {
    const auto usable = detail::check_usable(impl_.get());
    return usable ? impl_->publish(state.tensors_.get(), options.stream) : usable;
  });
}

void Publisher::close() {
  if (impl_ && !impl_->inherited()) impl_->await_hand_over();
  abort();
}

void Publisher::abort() {
  if (impl_ && !impl_->inherited()) impl_->abort();
}

std::size_t Publisher::subscribers() const { return impl_ ? impl_->subscribers() : 0; }
std::uint64_t Publisher::bytes_sent() const { return impl_ ? impl_->traffic.sent.get() : 0; }

}  // namespace ferrule
