#include "master/control/master_line.h"

#include <algorithm>

#include "engine/base/diagnostics.h"
#include "engine/loop/reactor.h"

namespace ferrule {
namespace {

using namespace std::chrono_literals;

/// As RFC 8305 recommends.
constexpr Duration head_start = 250ms;

/// glibc repeats a lost query only after 5 s, so another resolver starts beside one that is slow.
constexpr Duration resolver_interval = 1s;
constexpr int max_resolvers = 3;

}  // namespace

MasterLine::MasterLine(Reactor& reactor, Endpoint master, SecretPtr secret, Duration patience,
                       Callbacks callbacks)
    : reactor_(reactor),
      master_(std::move(master)),
      secret_(std::move(secret)),
      patience_(patience),
      callbacks_(std::move(callbacks)),
      timer_(reactor, [this] { on_timer(); }) {}

void MasterLine::connect() {
  disconnect();
  connecting_since_ = Clock::now();
  if (const auto address = Address::numeric(master_.text())) {
    return on_resolved(std::vector{*address});
  }
  lookup_ = std::make_shared<Lookup>();
  look_up();
}

void MasterLine::disconnect() {
  drop_lookup();
  timer_.cancel();
  attempts_.clear();
  stream_.reset();
}

void MasterLine::send(const Message& message) {
  if (stream_) stream_->send(message);
}

void MasterLine::expect_answer(Duration within) {
  stall_ = within;
  if (stream_ && has_brought_message_) timer_.fire_by(Clock::now() + within);
}

void MasterLine::set_backups(std::span<const std::string> addresses) {
  backups_.clear();
  for (const std::string& text : addresses) {
    if (const auto address = Address::numeric(text)) backups_.push_back(*address);
  }
}

void MasterLine::on_timer() {
  if (lookup_) return look_up();
  attempts_.empty() ? begin_race() : race();
}

std::optional<Address> MasterLine::master_wildcard() const {
  return stream_ ? stream_->their_wildcard() : std::nullopt;
}

Error MasterLine::obstacle() const {
  const bool connecting = lookup_ || !attempts_.empty();
  // A try that has only just begun says less than the end of the one before it.
  if (last_cause_ && (!connecting || Clock::now() < connecting_since_ + head_start)) {
    return *last_cause_;
  }
  if (lookup_) {
    return make_error(ErrorCode::unreachable, "the name server did not answer for \"{}\"",
                      master_.host);
  }
  return connecting ? describe_race() : Error{ErrorCode::unreachable, "no master answered"};
}

// The name.

void MasterLine::look_up() {
  timer_.fire_by(Clock::now() + resolver_interval);
  const auto deliver = [this, lookup = lookup_](const Result<std::vector<Address>>& addresses) {
    if (!lookup->wanted) return;
    reactor_.post([this, lookup, addresses] {
      if (lookup->wanted) on_resolved(addresses);
    });
  };
  const std::lock_guard lock(lookup_->mutex);
  if (lookup_->resolvers == max_resolvers) return;
  auto resolver = start_thread([deliver, lookup = lookup_, master = master_] {
    std::unique_lock resolver_lock(lookup->mutex, std::defer_lock);
    try {
      const auto addresses = Address::resolve(master);
      resolver_lock.lock();
      deliver(addresses);
    } catch (const std::bad_alloc&) {
      // Even an error takes memory to deliver. The timer starts another resolver in our place.
      if (!resolver_lock) resolver_lock.lock();
    }
    --lookup->resolvers;
  });
  if (resolver) {
    resolver->detach();
    ++lookup_->resolvers;
  } else if (lookup_->resolvers == 0) {
    deliver(resolver.error());
  }
}

void MasterLine::drop_lookup() {
  if (const auto lookup = std::exchange(lookup_, nullptr)) {
    const std::lock_guard lock(lookup->mutex);
    lookup->wanted = false;
  }
}

void MasterLine::on_resolved(const Result<std::vector<Address>>& addresses) {
  if (!addresses) return close(addresses.error());
  drop_lookup();
  resolved_.clear();
  for (const Address& address : *addresses) {
    const auto add = [&](const Address& host) {
      resolved_.push_back(host.with_port(address.port()));
    };
    add(address.is_wildcard() ? Address::loopback(address.family()) : address);
    // A master on [::] also serves IPv4, which may be all that its host has.
    if (address.is_wildcard() && address.family() == AF_INET6) add(Address::loopback(AF_INET));
  }
  begin_race();
}

// The addresses.

void MasterLine::begin_race() {
  for (const auto* addresses : {&resolved_, &backups_}) {
    for (const Address& address : *addresses) {
      const auto is_same = [&](const Attempt& other) {
        return other.address.text() == address.text();
      };
      if (std::ranges::none_of(attempts_, is_same)) attempts_.push_back({address});
    }
  }
  begun_ = 0;
  next_begins_ = {};
  redial_until_ = stream_ ? never : Clock::now() + patience_;
  race();
}

void MasterLine::race() {
  const TimePoint now = Clock::now();
  if (next_begins_ <= now) {
    next_begins_ = now + std::min(head_start, patience() / 4);
    if (begun_ < attempts_.size()) {
      dial(begun_++);
    } else if (now < redial_until_) {
      // A master may have started meanwhile, and a silent address must not keep us from it.
      for (std::size_t index = 0; index < attempts_.size(); ++index) {
        if (attempts_[index].deadline == never) dial(index);
      }
    }
  }
  const auto first = std::ranges::min_element(attempts_, {}, &Attempt::deadline);
  if (first->deadline == never && begun_ == attempts_.size() && !stream_) {
    return close(describe_race());
  }
  if (now < first->deadline) return timer_.fire_by(std::min(first->deadline, next_begins_));
  on_failed(first - attempts_.begin(),
            make_error(ErrorCode::unreachable, "no master answered within {:g} s",
                       to_seconds(patience_)));
}

void MasterLine::dial(std::size_t index) {
  Attempt& attempt = attempts_[index];
  attempt.dialer = std::make_unique<Dialer>(
      reactor_, Route{attempt.address.text()}, secret_,
      [this, index](Result<Connection> connection) { on_dialled(index, std::move(connection)); });
  attempt.deadline = Clock::now() + patience();
}

void MasterLine::on_dialled(std::size_t index, Result<Connection> connection) {
  if (!connection) return on_failed(index, connection.error());
  const Address local = local_address(connection->socket());
  const std::uint64_t serial = attempts_[index].serial = ++last_serial_;
  attempts_[index].stream = std::make_unique<MessageStream>(
      reactor_, std::move(*connection),
      MessageStream::Callbacks{[this, index, local] { on_hello(index, local); },
                               [this](Message message) { on_message(std::move(message)); },
                               [this, index, serial](const Error& cause) {
                                 serial == serial_ ? close(cause) : on_failed(index, cause);
                               }});
}

void MasterLine::on_hello(std::size_t index, const Address& local) {
  if (stream_) {
    // Going over to another master is for the membership to decide, after its full timeout.
    if (attempts_[index].stream->their_identity() != stream_->their_identity()) {
      return on_failed(index, {ErrorCode::unreachable, "another master answered"});
    }
    log_debug("the line to the master fails over to {}", attempts_[index].address.text());
    stream_->send(Detach{});
  }
  remote_ = attempts_[index].address;
  serial_ = attempts_[index].serial;
  has_brought_message_ = false;
  stream_ = std::move(attempts_[index].stream);
  attempts_.clear();
  timer_.cancel();
  last_cause_.reset();
  callbacks_.on_open(local);
}

void MasterLine::on_message(Message message) {
  has_brought_message_ = true;
  timer_.cancel();
  attempts_.clear();
  callbacks_.on_message(std::move(message));
}

void MasterLine::on_failed(std::size_t index, const Error& cause) {
  attempts_[index] = {.address = attempts_[index].address, .failure = cause};
  if (begun_ < attempts_.size()) next_begins_ = {};
  race();
}

/// What became of each address that was tried. The code is that of the last.
Error MasterLine::describe_race() const {
  Error all{ErrorCode::unreachable, {}};
  for (const Attempt& attempt : std::span(attempts_).first(begun_)) {
    Error one = attempt.failure.value_or(Error{ErrorCode::unreachable, "no master answered"});
    const std::string address = attempt.address.text();
    if (address == master_.text()) return one;
    all.code = one.code;
    all.message += fmt::format("{}{} at {}", all.message.empty() ? "" : "; ", one.message, address);
  }
  return all;
}

void MasterLine::close(const Error& cause) {
  disconnect();
  last_cause_ = cause;
  callbacks_.on_closed(cause);
}

}  // namespace ferrule
