#include "engine/loop/reactor.h"

#include <pthread.h>
#include <sched.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

using namespace std::chrono_literals;

/// Also the longest that an event can wait when a guest has walked away.
constexpr Duration guest_grace = 1ms;
/// How long a guest spins without an event before it goes to sleep.
constexpr Duration guest_patience = 500us;
/// How long the thread keeps polling shared memory after it last found work there, and how long
/// work there, or on one socket, keeps a guest from the other sockets and the timers.
constexpr Duration poller_patience = 50us;
/// How long a guest looks at shared memory alone. The system calls of a whole turn take as long.
constexpr Duration guest_spin = 3us;
/// A look takes less time than reading the clock.
constexpr int looks_per_reading = 16;
constexpr Duration longest_drive = 20ms;
constexpr Duration longest_sleep = 1h;

/// The watch that stands for `wake_event_`. Guests must not consume it.
constexpr std::uint64_t wake_watch = 0;

}  // namespace

Result<std::unique_ptr<Reactor>> Reactor::start(const ReactorOptions& options) {
  std::unique_ptr<Reactor> reactor(new Reactor());
  // The thread is joined before these go, unless it has succeeded and let go of them.
  const auto opened = std::make_shared<Latch>();
  Result<void> outcome = out_of_memory(ErrorCode::system);
  auto thread = start_thread([self = reactor.get(), options, opened, &outcome] {
    self->attempt([&] { outcome = self->open(options); });
    const bool ready = outcome.has_value();
    opened->set();
    if (ready) self->run();
  });
  if (!thread) return thread.error();
  opened->wait_until(never);
  if (!outcome) {
    thread->join();
    return outcome.error();
  }
  reactor->thread_ = std::move(*thread);
  return reactor;
}

Result<void> Reactor::open(const ReactorOptions& options) {
  ::pthread_setname_np(::pthread_self(), "ferrule");
  if (options.core >= 0) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET(options.core, &cores);
    if (::sched_setaffinity(0, sizeof(cores), &cores) != 0) {
      return system_error(fmt::format("cannot pin a reactor to core {}", options.core), errno);
    }
  }
  wake_event_ = Descriptor(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!wake_event_) return system_error("eventfd", errno);

  engine_ = options.engine == Engine::epoll ? Engine::epoll : Engine::io_uring;
  auto backend = engine_ == Engine::epoll ? make_epoll_backend() : make_uring_backend(counters_);
  if (!backend && options.engine == Engine::automatic) {
    log_debug("io_uring is not available ({})", backend.error().message);
    engine_ = Engine::epoll;
    backend = make_epoll_backend();
  }
  if (!backend) return backend.error();
  log_debug("the reactor uses {}", engine_ == Engine::epoll ? "epoll" : "io_uring");
  backend_ = std::move(*backend);
  try {
    backend_->watch(wake_watch, wake_event_.get(), POLLIN);
  } catch (const std::system_error& error) {
    return Error{ErrorCode::system, error.what()};
  }
  return {};
}

void Reactor::stop() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(inbox_mutex_);
    stopping_ = true;
    ring_inbox();
  }
  thread_.join();
  wake_event_ = Descriptor();
}

/// Under the inbox's lock, since what is in the inbox may lead to the reactor's destruction.
void Reactor::ring_inbox() {
  inbox_filled_ = true;
  parked_until_ = TimePoint();
  unparked_.notify_one();
  wake();
}

void Reactor::post(Task task) {
  std::unique_lock lock(inbox_mutex_);
  if (!stopped_) {
    inbox_.push_back(std::move(task));
    return ring_inbox();
  }
  lock.unlock();
  const std::lock_guard inside(mutex_);
  attempt(task);
  settle();
}

void Reactor::post(Errand& errand) noexcept {
  std::unique_lock lock(inbox_mutex_);
  if (!stopped_) {
    Errand** end = &first_errand_;
    while (*end != nullptr) end = &(*end)->next_;
    *end = &errand;
    return ring_inbox();
  }
  lock.unlock();
  const std::lock_guard inside(mutex_);
  run_errand(errand);
}

bool Reactor::await(const Errand& errand) noexcept {
  std::unique_lock lock(inbox_mutex_);
  errand_ran_.wait(lock, [&] { return errand.ran_; });
  return !errand.threw_;
}

void Reactor::run_errand(Errand& errand) {
  errand.threw_ = !attempt(errand.task_);
  settle();
  const std::lock_guard lock(inbox_mutex_);
  errand.ran_ = true;
  errand_ran_.notify_all();
}

void Reactor::fail(const std::exception& exception) noexcept {
  const bool is_memory = dynamic_cast<const std::bad_alloc*>(&exception) != nullptr;
  if (on_failure_) on_failure_(is_memory ? "it ran out of memory" : exception.what());
}

bool Reactor::has_readers() {
  while (readers_ && readers_->has_let_go()) readers_ = std::move(readers_->next_);
  return readers_ != nullptr;
}

bool Reactor::pins(std::span<const std::byte> memory) {
  const Offload* kernel = backend_ ? backend_->offload() : nullptr;
  return has_readers() || (kernel != nullptr && kernel->pins(memory));
}

bool Reactor::has_orphans() {
  const Offload* kernel = backend_ ? backend_->offload() : nullptr;
  return has_readers() || (kernel != nullptr && kernel->has_orphans());
}

void Reactor::wake() {
  if (!wake_sent_.exchange(true)) ::eventfd_write(wake_event_.get(), 1);
}

void Reactor::run() {
  std::unique_lock lock(mutex_);
  for (run_inbox(); !close_inbox(); run_inbox()) {
    run_timers();
    const bool offloading = offload() != nullptr && offload()->busy();
    if (!offloading && Clock::now() < parked_until_.load()) {
      park(lock);
    } else {
      attempt([&] { sleep_in_backend(lock); });
      settle();
    }
  }
  backend_.reset();
  readers_.reset();
  page_pipe_ = PagePipe();
}

/// True if the thread is to end, and has run all that it was given.
bool Reactor::close_inbox() {
  if (!stopping_) return false;
  const std::lock_guard lock(inbox_mutex_);
  stopped_ = !inbox_filled_;
  return stopped_;
}

void Reactor::sleep_in_backend(std::unique_lock<std::mutex>& lock) {
  const bool worked = run_pollers();
  const TimePoint now = Clock::now();
  if (worked) spin_until_ = std::max(spin_until_, now + poller_patience);
  const bool spinning = now < spin_until_;
  Duration timeout = Duration::zero();
  if (!spinning && !inbox_filled_ &&
      std::all_of(pollers_.begin(), pollers_.end(), std::mem_fn(&Poller::prepare_to_sleep))) {
    const TimePoint next = timers_.empty() ? never : timers_.begin()->first;
    timeout = std::clamp(next - now, Duration::zero(), longest_sleep);
  }

  for (const std::uint64_t id : changed_watches_) {
    const auto found = watches_.find(id);
    if (found == watches_.end()) continue;
    Watch& watch = *found->second;
    watch.changed_ = false;
    if (watch.told_backend_ != watch.wanted_) backend_->watch(id, watch.descriptor_, watch.wanted_);
    watch.told_backend_ = watch.wanted_;
  }
  changed_watches_.clear();
  backend_->prepare();

  in_backend_ = true;
  lock.unlock();
  if (spinning && !worked) ::sched_yield();
  backend_->wait(timeout);
  lock.lock();
  in_backend_ = false;

  backend_->collect(ready_);
  settle();
  dispatch();
}

void Reactor::park(std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  while (true) {
    {
      std::unique_lock inbox_lock(inbox_mutex_);
      const auto over = [&] { return inbox_filled_ || Clock::now() >= parked_until_.load(); };
      if (unparked_.wait_for(inbox_lock, guest_grace, over)) break;
    }
    // Guests that only start operations keep the thread parked without serving heartbeats.
    if (!guest_turned_.exchange(false) && lock.try_lock()) {
      as_guest_ = true;
      guest_time_ = Clock::now();
      attempt([this] { turn_as_guest(); });
      settle();
      as_guest_ = false;
      lock.unlock();
    }
  }
  lock.lock();
}

bool Reactor::enter(TimePoint now) {
  if (!mutex_.try_lock()) return false;
  // What was posted runs on the reactor's thread, and ahead of anything that comes later.
  if (!backend_ || inbox_filled_ || (offload() != nullptr && offload()->busy())) {
    mutex_.unlock();
    return false;
  }
  as_guest_ = true;
  guest_time_ = now;
  return true;
}

void Reactor::leave() {
  settle();
  as_guest_ = false;
  parked_until_.store(guest_time_ + guest_grace, std::memory_order_relaxed);
  // The thread sleeps on timers and watches that may be out of date now.
  if (in_backend_) wake();
  mutex_.unlock();
}

void Reactor::take_over() {
  const std::lock_guard lock(inbox_mutex_);
  parked_until_ = TimePoint();
  unparked_.notify_one();
}

void Reactor::drive(const Latch& done, TimePoint deadline) {
  TimePoint now = Clock::now();
  deadline = std::min(deadline, now + longest_drive);
  TimePoint give_up = now + guest_patience;
  while (!done.is_set()) {
    bool worked = false;
    if (enter(now)) {
      guest_turned_.store(true, std::memory_order_relaxed);
      attempt([&] {
        try_usual_watch();
        worked = done.is_set() || turn_as_guest();
      });
      leave();
    }
    if (done.is_set()) return;
    // The peer that we wait for may need this core.
    if (!worked) ::sched_yield();
    now = Clock::now();
    if (worked) give_up = now + guest_patience;
    if (now >= std::min(give_up, deadline)) return take_over();
  }
}

/// Where the answers all come from one socket, reading it unasked saves the call of `poll`.
void Reactor::try_usual_watch() {
  const auto [last, before] = recent_watches_;
  if (last != before || last == wake_watch || !pollers_.empty()) return;
  // Or calls that always find their answer waiting would keep the timers and the master unheard.
  if (guest_time_ >= sockets_due_) return;
  ready_.push_back({last, POLLIN});
  dispatch();
}

bool Reactor::turn_as_guest() {
  bool worked = run_pollers();
  if (!pollers_.empty()) {
    const TimePoint start = guest_time_;
    for (int looks = 1; !worked; ++looks) {
      if (looks % looks_per_reading == 0 && Clock::now() >= start + guest_spin) break;
      worked = run_pollers();
    }
    if (worked && start < sockets_due_) return true;
  }
  sockets_due_ = guest_time_ + poller_patience;
  polled_.clear();
  for (const auto& [id, watch] : watches_) {
    polled_.push_back(
        {watch->wanted_ != 0 ? watch->descriptor_ : -1, static_cast<short>(watch->wanted_), 0});
  }
  const bool ready = ::poll(polled_.data(), polled_.size(), 0) > 0;
  if (ready) {
    const pollfd* entry = polled_.data();
    for (const auto& [id, watch] : watches_) {
      if (entry->revents != 0) ready_.push_back({id, static_cast<unsigned>(entry->revents)});
      ++entry;
    }
    recent_watches_ = {ready_.back().watch, recent_watches_.front()};
    dispatch();
  }
  run_timers();
  return worked || ready;
}

bool Reactor::run_pollers() {
  bool worked = false;
  for (std::size_t index = 0; index < pollers_.size(); ++index) {
    worked |= pollers_[index]->poll();
  }
  settle();
  return worked;
}

void Reactor::dispatch() {
  for (const Readiness& readiness : ready_) {
    if (readiness.watch == wake_watch) {
      eventfd_t count = 0;
      ::eventfd_read(wake_event_.get(), &count);
      wake_sent_ = false;
    } else if (const auto found = watches_.find(readiness.watch); found != watches_.end()) {
      const bool broken = (readiness.events & ~unsigned{POLLIN | POLLOUT}) != 0;
      const unsigned events = found->second->wanted_ & (broken ? ~0U : readiness.events);
      if (events != 0) attempt([&] { found->second->callback_(events); });
      settle();
    }
  }
  ready_.clear();
}

void Reactor::run_inbox() {
  if (!inbox_filled_) return;
  Errand* errand = nullptr;
  {
    const std::lock_guard lock(inbox_mutex_);
    running_.swap(inbox_);
    errand = std::exchange(first_errand_, nullptr);
    inbox_filled_ = false;
  }
  for (const Task& task : running_) attempt(task);
  running_.clear();
  settle();
  while (errand != nullptr) run_errand(*std::exchange(errand, errand->next_));
}

void Reactor::run_timers() {
  const TimePoint time = now();
  while (!timers_.empty() && timers_.begin()->first <= time) {
    Timer& timer = *timers_.begin()->second;
    timer.cancel();
    attempt(timer.task_);
    settle();
  }
}

void Reactor::settle() noexcept {
  while (Deferred* next = first_deferred_) {
    first_deferred_ = next->next_;
    if (first_deferred_ == nullptr) deferred_end_ = &first_deferred_;
    next->scheduled_ = false;
    attempt(next->task_);
  }
  while (retired_ != nullptr) delete std::exchange(retired_, retired_->next_retired_);
}

}  // namespace ferrule
