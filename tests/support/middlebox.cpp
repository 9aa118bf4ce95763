#include "tests/support/middlebox.h"

#include <netinet/tcp.h>
#include <poll.h>

#include <list>

namespace ferrule::test {
namespace {

/// One direction of a connection.
struct Pipe {
  std::shared_ptr<Descriptor> from;
  std::shared_ptr<Descriptor> to;
  bool inward;
  int bytes_per_second = 0;
  std::size_t bytes_read = 0;
  std::string buffered{};
  std::chrono::steady_clock::time_point free_at{};

  /// The bytes that it passed on, or -1 at the end. `on_read` may change them.
  ssize_t move(const std::function<void(Pipe&)>& on_read) {
    const auto now = std::chrono::steady_clock::now();
    if (now < free_at) return 0;
    if (buffered.empty()) {
      char bytes[65536];
      const ssize_t got = ::recv(from->get(), bytes, sizeof(bytes), MSG_DONTWAIT);
      if (got < 0 && errno != EAGAIN) reset_connection(*to);
      if (got <= 0) return got < 0 && errno == EAGAIN ? 0 : -1;
      buffered.assign(bytes, got);
      bytes_read += got;
      if (inward) on_read(*this);
      if (bytes_per_second > 0)
        free_at = std::max(free_at, now - 5ms) + 1'000'000us * got / bytes_per_second;
    }
    const ssize_t sent =
        ::send(to->get(), buffered.data(), buffered.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) reset_connection(*from);
    if (sent < 0) return errno == EAGAIN ? 0 : -1;
    buffered.erase(0, sent);
    return sent;
  }
};

}  // namespace

Middlebox::Middlebox(Cluster& cluster, int index, Script script)
    : listener_(listen_for_children()),
      reservation_(reserve_port("127.0.0.1")),
      target_(local_address(reservation_)) {
  cluster.adjust = [index, port = local_address(reservation_).port(),
                    address = local_address(listener_).text()](int peer, JoinOptions& options) {
    if (peer != index) return;
    options.port = port;
    options.advertise = address;
  };
  cluster.spawn_service([&] { serve(cluster.flags, script); });
}

Middlebox::Middlebox(Cluster& cluster, Script script, int index)
    : listener_(listen_for_children()), target_(Address::numeric(cluster.options.master).value()) {
  cluster.adjust = [index, address = local_address(listener_).text()](int peer,
                                                                      JoinOptions& options) {
    if (peer == index) options.master = address;
  };
  cluster.spawn_service([&] { serve(cluster.flags, script); });
}

void Middlebox::serve(Flags& flags, const Script& script) const {
  std::list<Pipe> pipes;
  std::list<Pipe> stalled;
  std::size_t passed = 0;
  int connections = 0;
  const Descriptor* last_read = nullptr;
  const auto is_due = [&] {
    return passed > script.after_bytes && (script.for_ever || flags[script.flag] == 0);
  };
  const auto on_read = [&](Pipe& pipe) {
    passed += pipe.buffered.size();
    last_read = pipe.from.get();
    if (pipe.bytes_per_second < script.bytes_per_second)
      flags[script.flag] += static_cast<int>(pipe.buffered.size());
    if (!script.watch_for.empty() && pipe.buffered.find(script.watch_for) != std::string::npos)
      flags[script.flag] = 1;
    if (script.fault != Fault::flip || !is_due()) return;
    const auto flip = [&](char& byte) { byte = static_cast<char>(byte ^ script.flipped_bits); };
    if (flags[script.flag] == 1) {
      if (pipe.buffered.size() > 4096) flip(pipe.buffered[4000]);
    } else if (pipe.bytes_read > script.after_bytes) {
      flags[script.flag] = 1;
      const std::size_t before = pipe.bytes_read - pipe.buffered.size();
      flip(pipe.buffered[script.after_bytes - before]);
    }
  };
  while (true) {
    std::vector<pollfd> waits{{listener_.get(), POLLIN, 0}};
    for (const Pipe& pipe : pipes) {
      if (std::chrono::steady_clock::now() < pipe.free_at) continue;
      waits.push_back(pipe.buffered.empty() ? pollfd{pipe.from->get(), POLLIN, 0}
                                            : pollfd{pipe.to->get(), POLLOUT, 0});
    }
    ::poll(waits.data(), waits.size(), waits.size() <= pipes.size() ? 1 : -1);
    if (Descriptor accepted{::accept(listener_.get(), nullptr, nullptr)}) {
      const auto outer = std::make_shared<Descriptor>(std::move(accepted));
      const auto inner = std::make_shared<Descriptor>(connect_to(target_).value());
      enable_tcp_option(*outer, TCP_NODELAY);
      enable_tcp_option(*inner, TCP_NODELAY);
      if (script.fault == Fault::refuse_first && connections == 0) reset_connection(*outer);
      pipes.push_back(
          {outer, inner, true,
           script.bytes_per_second / (connections++ == script.slow_connection ? 10 : 1)});
      pipes.push_back({inner, outer, false});
    }
    if ((script.fault == Fault::stall || script.fault == Fault::stall_one ||
         script.fault == Fault::reset) &&
        is_due()) {
      pipes.remove_if([&](const Pipe& pipe) {
        if (script.fault == Fault::stall_one && pipe.from.get() != last_read &&
            pipe.to.get() != last_read)
          return false;
        script.fault == Fault::reset ? reset_connection(*pipe.from) : stalled.push_back(pipe);
        return true;
      });
      flags[script.flag] = 1;
    }
    pipes.remove_if([&](Pipe& pipe) {
      if (pipe.move(on_read) >= 0) return false;
      ::shutdown(pipe.to->get(), SHUT_WR);
      return true;
    });
  }
}

}  // namespace ferrule::test
