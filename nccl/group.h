// The calls between `ncclGroupStart` and `ncclGroupEnd`. A call outside those is a group of its
// own.
#pragma once

#include "nccl/comm.h"

namespace ferrule::nccl {

/// A valid call on a stream, which has not been started.
struct Launch {
  using Kind = Flight::Kind;

  std::shared_ptr<Comm> comm;
  cudaStream_t stream = nullptr;
  std::function<Pending(Communicator&, const CallOptions&)> start{};
  Operator reduction{};
  Kind kind = Kind::collective;
  int peer = -1;
};

/// A communicator that is forming.
struct Arrival {
  std::shared_ptr<Comm> comm;
  ncclComm_t* handle = nullptr;  ///< Where the program has it.
  bool is_awaited = true;
};

/// Each thread has one.
class Group {
 public:
  static Group& of_this_thread();

  void open() { ++depth_; }
  /// The outermost one starts all calls, or none if any was refused.
  ncclResult_t close();

  void add(Launch launch) { work_.launches.push_back(std::move(launch)); }
  void add(Arrival arrival) { work_.arrivals.push_back(std::move(arrival)); }
  /// It runs once the calls have started, and returns `ncclSuccess` or `ncclInProgress`.
  void add_ending(std::function<ncclResult_t()> ending) {
    work_.endings.push_back(std::move(ending));
  }
  void refuse(const Failure& failure) {
    if (depth_ > 0 && !work_.refusal) work_.refusal = failure;
  }

 private:
  struct Work {
    std::vector<Launch> launches;
    std::vector<Arrival> arrivals;
    std::vector<std::function<ncclResult_t()>> endings;
    std::optional<Failure> refusal;
  };

  int depth_ = 0;
  Work work_;
};

/// Runs the body of an exported function that adds to this thread's group.
template <class Body>
ncclResult_t grouped(const char* function, const Body& body) noexcept {
  return guarded(function, [&] {
    Group& group = Group::of_this_thread();
    group.open();
    try {
      body(group);
    } catch (...) {
      group.refuse(Failure::current());
      group.close();
      throw;
    }
    return group.close();
  });
}

}  // namespace ferrule::nccl
