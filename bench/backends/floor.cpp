// ferrule-bench-floor: an in-place sum of float32 between two processes, with nothing but the
// moving and the adding. It has no members, commit or recovery, and its lent pages are never
// confirmed. So it shows what each way of moving bytes is worth on this machine.
#include <sys/mman.h>
#include <sys/uio.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <stdexcept>

#include "bench/harness/children.h"
#include "bench/harness/loopback.h"
#include "bench/harness/measure.h"

namespace ferrule::bench {
namespace {

using Bytes = std::span<std::byte>;

/// What a process shows the other.
struct alignas(64) Notice {
  std::atomic<std::uint64_t> meetings{0};
  pid_t process = 0;
  std::byte* buffer = nullptr;
};

std::byte* map_shared(std::size_t bytes) {
  void* data = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  checked(data == MAP_FAILED ? -1 : 0, "mmap");
  return static_cast<std::byte*>(data);
}

void add_to(Bytes sums, const std::byte* terms) {
  auto* __restrict left = reinterpret_cast<float*>(sums.data());
  const auto* __restrict right = reinterpret_cast<const float*>(terms);
  for (std::size_t index = 0; index < sums.size() / sizeof(float); ++index) {
    left[index] += right[index];
  }
}

class FloorBackend final : public Backend {
 public:
  FloorBackend(int rank, int socket, Notice* notices, std::byte* shared, const Options& options)
      : Backend(rank, 2),
        socket_(socket),
        ours_(notices[rank]),
        theirs_(notices[1 - rank]),
        shared_(shared),
        options_(options),
        slot_(options.segment_bytes) {
    ours_.process = getpid();
    checked(fcntl(socket, F_SETFL, O_NONBLOCK), "fcntl");
    checked(pipe2(pipe_, O_NONBLOCK), "pipe");
    checked(fcntl(pipe_[1], F_SETPIPE_SZ, 1 << 20), "fcntl");
  }

  [[nodiscard]] bool supports(const Case& what, bool in_place) const override {
    return in_place && what.collective == Collective::all_reduce &&
           what.type == DataType::float32 && what.op == Op::sum;
  }

  std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    return {std::shared_ptr<void>(), bytes > 0 ? shared_ : nullptr};
  }

  Operation prepare(const Call& call) override {
    ours_.buffer = call.output;
    const Bytes whole(call.output, call.bytes());
    const std::size_t half = call.count / 2 * sizeof(float);
    halves_ = {whole.first(half), whole.subspan(half)};
    const bool over_tcp = options_.algorithm == "send" || options_.algorithm == "splice";
    return {[=, this] { over_tcp ? through_socket() : through_memory(); }, call.output};
  }

  void barrier() override {
    const std::uint64_t meeting = ++ours_.meetings;
    spin_until([&] { return theirs_.meetings >= meeting; });
  }

  void maximum(std::span<double> values) override {
    std::vector<double> theirs(values.size());
    queue_.push_back(std::as_writable_bytes(values));
    receive(std::as_writable_bytes(std::span(theirs)));
    finish();
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::max(values[i], theirs[i]);
  }

 private:
  [[nodiscard]] std::size_t slices() const { return halves_[1].size() / slot_.bytes + 1; }

  /// Of the half that this rank reduces. It is empty past the end.
  [[nodiscard]] Bytes slice(int owner, std::size_t index) const {
    const Bytes rest = halves_[owner].subspan(std::min(index * slot_.bytes, halves_[owner].size()));
    return rest.first(std::min(rest.size(), slot_.bytes));
  }

  void through_socket() {
    queue_.push_back(slice(next(), 0));
    for (std::size_t index = 0; index < slices(); ++index) {
      const Bytes own = slice(rank, index);
      receive({slot_.data, own.size()});
      add_to(own, slot_.data);
      queue_.insert(queue_.end(), {own, slice(next(), index + 1)});
      receive(slice(next(), index));
    }
    finish();
  }

  void through_memory() {
    for (std::size_t index = 0; index < slices(); ++index) {
      const Bytes own = slice(rank, index);
      const Bytes other = slice(next(), index);
      add_to(own, shared_ ? twin_of(own) : pull(own, slot_.data));
      barrier();
      shared_ ? std::memcpy(other.data(), twin_of(other), other.size()) : pull(other, other.data());
    }
    barrier();
  }

  /// Where the other process has the same elements.
  [[nodiscard]] std::byte* twin_of(Bytes ours) const {
    return theirs_.buffer + (ours.data() - ours_.buffer);
  }

  std::byte* pull(Bytes ours, std::byte* place) const {
    const iovec local{place, ours.size()};
    const iovec remote{twin_of(ours), ours.size()};
    checked(process_vm_readv(theirs_.process, &local, 1, &remote, 1, 0), "process_vm_readv");
    return place;
  }

  static std::size_t moved(ssize_t result) {
    return result < 0 && errno == EAGAIN ? 0 : checked(result, "the exchange");
  }

  /// Until the socket is full.
  void send_queued() {
    while (!queue_.empty()) {
      Bytes& rest = queue_.front();
      if (options_.algorithm == "splice" && !rest.empty()) {
        const iovec pages{rest.data(), rest.size()};
        if (piped_ == 0) piped_ = moved(vmsplice(pipe_[1], &pages, 1, 0));
        const std::size_t sent = moved(splice(pipe_[0], nullptr, socket_, nullptr, piped_, 0));
        piped_ -= sent;
        rest = rest.subspan(sent);
      } else if (!rest.empty()) {
        rest = rest.subspan(moved(send(socket_, rest.data(), rest.size(), MSG_NOSIGNAL)));
      }
      if (!rest.empty()) return;
      queue_.pop_front();
    }
  }

  void receive(Bytes rest) {
    spin_until([&] {
      send_queued();
      if (!rest.empty()) rest = rest.subspan(moved(recv(socket_, rest.data(), rest.size(), 0)));
      return rest.empty();
    });
  }

  /// The other end may read lent pages until it gets here too.
  void finish() {
    spin_until([&] { return send_queued(), queue_.empty(); });
    barrier();
  }

  template <class Condition>
  void spin_until(const Condition& is_met) const {
    const Clock::time_point deadline = Clock::now() + options_.timeout;
    while (!is_met()) {
      if (Clock::now() > deadline) throw std::runtime_error("the exchange timed out");
    }
  }

  int socket_;
  Notice& ours_;
  const Notice& theirs_;
  std::byte* shared_;  // This process's buffer, if the two map each other's.
  const Options& options_;
  Memory slot_;
  std::array<Bytes, 2> halves_;
  std::deque<Bytes> queue_;
  int pipe_[2] = {};
  std::size_t piped_ = 0;  // Of the first in the queue.
};

void run_peers(const Options& options) {
  if (options.peers != 2 || options.segment_bytes % sizeof(float) != 0) {
    throw std::runtime_error("the floor needs 2 peers, and segments of whole elements");
  }
  const Connection connection = connect_loopback(options);
  auto* const notices = new (map_shared(2 * sizeof(Notice))) Notice[2];
  std::size_t largest = 0;
  for (const Case& what : options.cases) largest = std::max(largest, what.bytes());
  std::array<std::byte*, 2> buffers{};
  if (options.algorithm == "mapped") buffers = {map_shared(largest), map_shared(largest)};
  Options in_place = options;
  in_place.out_of_place = false;
  Children children(options);
  children.start_peers([&](int rank) {
    FloorBackend backend(rank, rank == 0 ? connection.sender : connection.receiver, notices,
                         buffers[rank], in_place);
    run_cases(backend, in_place);
  });
  children.wait();
}

}  // namespace
}  // namespace ferrule::bench

int main(int argc, char** argv) {
  using namespace ferrule::bench;
  return run_program(Program::floor, argc, argv, run_peers);
}
