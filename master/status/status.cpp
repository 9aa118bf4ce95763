#include "master/status/status.h"

#include <future>
#include <optional>

#include "engine/base/diagnostics.h"
#include "engine/loop/reactor.h"
#include "master/control/master_line.h"

namespace ferrule {

Result<Status> fetch_status(std::string_view master, const std::string& secret_file) {
  const auto endpoint = Endpoint::parse(master, default_master_port);
  if (!endpoint) return endpoint.error();
  const auto secret = Secret::load({}, secret_file);
  if (!secret) return secret.error();
  return fetch_status(*endpoint, *secret, std::chrono::seconds(3));
}

Result<Status> fetch_status(const Endpoint& master, const SecretPtr& secret, Duration patience) {
  auto reactor = Reactor::start({.engine = Engine::epoll});
  if (!reactor) return reactor.error();

  Result<Status> answer = Error{ErrorCode::timeout, "it did not answer"};
  bool connecting = true;
  std::promise<void> answered;
  std::optional<MasterLine> line;
  const auto finish = [&](Result<Status> result) {
    connecting = false;
    line->disconnect();
    answer = std::move(result);
    answered.set_value();
  };
  const auto ask = [&](const Address&) {
    connecting = false;
    line->send(StatusRequest{});
  };
  const MasterLine::Callbacks callbacks{ask,
                                        [&](Message message) {
                                          if (auto* status = std::get_if<Status>(&message))
                                            finish(std::move(*status));
                                        },
                                        finish};
  auto outcome = answered.get_future();
  (*reactor)->call([&] { line.emplace(**reactor, master, secret, patience, callbacks).connect(); });
  outcome.wait_for(3 * patience);
  (*reactor)->call([&] {
    if (connecting) answer = line->obstacle();
    line.reset();
  });
  if (answer) return answer;
  return make_error(answer.error().code, "no status from {}: {}", master.text(),
                    answer.error().message);
}

}  // namespace ferrule
