#pragma once

#include <ferrule/result.h>

#include <functional>
#include <thread>

namespace ferrule {

/// Starts a thread that takes no signal, so that the host's handlers run on the host's threads.
Result<std::thread> start_thread(std::function<void()> task);

}  // namespace ferrule
