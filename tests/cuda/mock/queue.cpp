// The threads that carry out the work of streams.
#include <algorithm>
#include <random>
#include <thread>
#include <utility>

#include "tests/cuda/mock/state.h"

namespace mock {
namespace {

constexpr std::size_t launch_queue_tasks = 1024;

void serve(const std::shared_ptr<Queue>& queue, unsigned seed) {
  on_stream_thread = true;
  std::minstd_rand random(seed);
  std::unique_lock lock(state().mutex);
  while (true) {
    queue->pushed.wait(lock, [&] { return !queue->tasks.empty() || queue->closed; });
    if (queue->tasks.empty()) break;
    // A deque does not move its front while others append to it.
    const Task& task = queue->tasks.front();
    state().progress.wait(lock, [&] { return all_passed(task.after); });

    lock.unlock();
    if (random() % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
    if (task.work && !state().broken) task.work();
    lock.lock();

    if (++task.stream->finished == task.stream->submitted) std::erase(state().busy, task.stream);
    queue->tasks.pop_front();
    state().progress.notify_all();
  }
  queue->started = false;
}

}  // namespace

bool Mark::passed() const { return stream == nullptr || stream->finished >= tasks; }

bool all_passed(const std::vector<Mark>& marks) {
  return std::ranges::all_of(marks, &Mark::passed);
}

std::vector<Mark> ends_before(const Stream& stream) {
  const Stream& legacy = stream->context->legacy_stream;
  std::vector<Mark> ends;
  for (const Stream& other : state().busy) {
    const bool implied = other->context == stream->context && other->blocking && stream->blocking &&
                         (other == legacy || stream == legacy);
    if (other == stream || implied) ends.push_back({other, other->submitted});
  }
  return ends;
}

CUresult enqueue(Call& call, const Stream& stream, Task task) {
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (const CUresult error = refuse_if_implicit(stream)) return error;
  // Captured work is not carried out, and the mock cannot launch a graph.
  if (stream->capture == CU_STREAM_CAPTURE_STATUS_ACTIVE) return CUDA_SUCCESS;
  if (stream->capture != CU_STREAM_CAPTURE_STATUS_NONE)
    return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;

  const auto queue = controls().one_queue != 0 ? stream->context->only_queue : stream->queue;
  call.wait([&] { return queue->tasks.size() < launch_queue_tasks; });
  for (Mark& end : ends_before(stream)) task.after.push_back(std::move(end));
  task.stream = stream;
  if (stream->submitted++ == stream->finished) state().busy.push_back(stream);
  queue->tasks.push_back(std::move(task));
  queue->pushed.notify_one();

  static unsigned threads = 0;
  if (!std::exchange(queue->started, true)) std::thread(serve, queue, ++threads).detach();
  return CUDA_SUCCESS;
}

}  // namespace mock
