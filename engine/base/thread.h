#pragma once

#include <ferrule/result.h>

#include <functional>
#include <thread>

namespace ferrule {

/// Starts a thread that takes no signal, so that the host's handlers run on the host's threads.
///
/// The thread does not inherit a binding that was meant for its caller alone. If OpenMP has bound
/// the caller to a place, it runs on all places. If that leaves it one CPU, or the caller has only
/// one, it runs on all that its cpuset allows. Any wider choice, as by `taskset`, holds.
Result<std::thread> start_thread(std::function<void()> task);

}  // namespace ferrule
