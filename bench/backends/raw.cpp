// ferrule-bench-raw: the ceiling of loopback TCP. Each of two processes sends one whole buffer
// while it receives another, which is the traffic of a ring all-reduce between two peers.
#include <sched.h>
#include <sys/socket.h>

#include <algorithm>
#include <future>
#include <stdexcept>
#include <vector>

#include "bench/harness/children.h"
#include "bench/harness/loopback.h"
#include "bench/harness/measure.h"

namespace ferrule::bench {
namespace {

class RawBackend final : public Backend {
 public:
  RawBackend(int rank, int outgoing, int incoming, const Options& options)
      : Backend(rank, 2), outgoing_(outgoing), incoming_(incoming), options_(options) {}

  [[nodiscard]] bool supports(const Case&, bool) const override { return true; }

  Operation prepare(const Call& call) override {
    const std::span<const std::byte> input(call.input, call.bytes());
    const std::span<std::byte> output(call.output, call.bytes());
    if (options_.algorithm == "threads")
      return {[=, this] { on_threads(input, output); }, call.output};
    return {[=, this] { in_turns(input, output); }, call.output};
  }

  void barrier() override {
    std::byte tokens[2] = {};
    in_turns({&tokens[0], 1}, {&tokens[1], 1});
  }

  void maximum(std::span<double> values) override {
    std::vector<double> theirs(values.size());
    in_turns(std::as_bytes(values), std::as_writable_bytes(std::span(theirs)));
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::max(values[i], theirs[i]);
  }

 private:
  // Each moves at most one segment, takes it off the front of `rest`, and says whether it did.
  bool send_some(std::span<const std::byte>& rest, int flags) const {
    const std::size_t bytes = std::min(rest.size(), options_.segment_bytes);
    return bytes > 0 && advance(rest, send(outgoing_, rest.data(), bytes, flags | MSG_NOSIGNAL));
  }

  bool receive_some(std::span<std::byte>& rest, int flags) const {
    const std::size_t bytes = std::min(rest.size(), options_.segment_bytes);
    return bytes > 0 && advance(rest, recv(incoming_, rest.data(), bytes, flags));
  }

  static bool advance(auto& rest, ssize_t moved) {
    if (moved < 0 && errno == EAGAIN) return false;
    rest = rest.subspan(checked(moved, "the exchange"));
    return moved > 0;
  }

  [[noreturn]] static void time_out() { throw std::runtime_error("the exchange timed out"); }

  void in_turns(std::span<const std::byte> input, std::span<std::byte> output) const {
    const bool spin = options_.algorithm == "spin";
    const Clock::time_point deadline = Clock::now() + options_.timeout;
    while (!input.empty() || !output.empty()) {
      const bool sent = send_some(input, MSG_DONTWAIT);
      if (receive_some(output, MSG_DONTWAIT) || sent) continue;
      if (Clock::now() > deadline) time_out();
      if (spin) {
        sched_yield();
      } else {
        pollfd events[] = {{input.empty() ? -1 : outgoing_, POLLOUT, 0},
                           {output.empty() ? -1 : incoming_, POLLIN, 0}};
        checked(poll(events, 2, static_cast<int>(options_.timeout.count())), "poll");
      }
    }
  }

  void on_threads(std::span<const std::byte> input, std::span<std::byte> output) const {
    auto sending = std::async(std::launch::async, [&] {
      while (send_some(input, 0)) {
      }
    });
    while (receive_some(output, MSG_WAITALL)) {
    }
    sending.get();
    if (!input.empty() || !output.empty()) time_out();
  }

  int outgoing_;
  int incoming_;
  const Options& options_;
};

void run_peers(const Options& options) {
  if (options.peers != 2 || options.cases.front().collective != Collective::sendrecv) {
    throw std::runtime_error("the raw exchange is sendrecv between 2 peers");
  }
  // One connection for each direction, so that the two do not contend for a socket's lock.
  const Connection from[] = {connect_loopback(options), connect_loopback(options)};
  Children children(options);
  children.start_peers([&](int rank) {
    RawBackend backend(rank, from[rank].sender, from[1 - rank].receiver, options);
    run_cases(backend, options);
  });
  children.wait();
}

}  // namespace
}  // namespace ferrule::bench

int main(int argc, char** argv) {
  using namespace ferrule::bench;
  return run_program(Program::raw, argc, argv, run_peers);
}
