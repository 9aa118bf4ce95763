#include "engine/link/route_racer.h"

#include <algorithm>

#include "engine/base/random.h"
#include "engine/link/link_hello.h"

namespace ferrule {
namespace {

/// TCP sends a lost SYN again ever more rarely, so a fresh try finds a repaired path sooner.
constexpr Duration redial_after = std::chrono::seconds(3);

}  // namespace

Route meeting_at(std::string address, std::uint64_t epoch, std::uint64_t relay,
                 std::uint32_t ticket) {
  return {
      std::move(address),
      with_check({.kind = FrameKind::relay_hello, .call = epoch, .digest = relay, .tag = ticket})};
}

RouteRacer::RouteRacer(Reactor& reactor, Routes routes, Callbacks callbacks)
    : reactor_(reactor),
      routes_(std::move(routes)),
      callbacks_(std::move(callbacks)),
      primary_(routes_.direct),
      head_start_(reactor, [this] { start_alternatives(); }) {}

void RouteRacer::open(bool with_head_start) {
  racing_ = true;
  alternatives_started_ = false;
  start(primary_, Path::primary);
  with_head_start ? head_start_.fire_by(Clock::now() + routes_.head_start) : start_alternatives();
}

void RouteRacer::start_alternatives() {
  if (std::exchange(alternatives_started_, true)) return;
  if (has_backup()) start({routes_.backup}, Path::backup);
  for (const Route& route : routes_.relayed) start(route, Path::primary);
}

void RouteRacer::dial(Path path, std::size_t count) {
  if (count == 0) return;
  const TimePoint now = Clock::now();
  attempts_.remove_if(
      [&](const Attempt& attempt) { return attempt.started + redial_after <= now; });
  std::size_t dialling =
      std::count_if(attempts_.begin(), attempts_.end(),
                    [&](const Attempt& attempt) { return attempt.path == path; });
  for (; dialling < count; ++dialling)
    start(path == Path::primary ? primary_ : Route{routes_.backup}, path);
}

void RouteRacer::stop() {
  racing_ = false;
  head_start_.cancel();
  attempts_.clear();
}

void RouteRacer::reroute(Routes routes) {
  stop();
  routes_ = std::move(routes);
  primary_ = routes_.direct;
}

void RouteRacer::start(const Route& route, Path path) {
  const auto attempt = attempts_.emplace(attempts_.end());
  attempt->route = route;
  attempt->path = path;
  attempt->started = Clock::now();
  if (const auto& request = route.relay_request;
      request && request->kind == FrameKind::relay_hello) {
    const auto ticket = static_cast<std::uint32_t>(random_id()) | 1;
    attempt->route = meeting_at(route.address, request->call, request->digest, ticket);
    routes_.knock(request->digest, ticket);
  }
  attempt->dialer.emplace(reactor_, attempt->route, routes_.secret,
                          [this, attempt](Result<Connection> connection) {
                            on_dialled(attempt, std::move(connection));
                          });
}

void RouteRacer::on_dialled(std::list<Attempt>::iterator attempt, Result<Connection> connection) {
  const Route route = attempt->route;
  const Path path = attempt->path;
  attempts_.erase(attempt);
  if (connection) {
    if (racing_ && route.relay_request) primary_ = route;
    if (racing_) stop();
    return callbacks_.on_connection(std::move(*connection), path);
  }
  if (!racing_) return;
  if (path == Path::primary && route.address == routes_.direct.address)
    direct_fault_ = connection.error();
  start_alternatives();
  if (attempts_.empty()) callbacks_.on_failed(direct_fault_);
}

}  // namespace ferrule
