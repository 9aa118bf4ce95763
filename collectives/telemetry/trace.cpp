// Flows as Chrome's JSON trace events. The format ties counters to a process, so each flow is one.
#include <ferrule/flow.h>

#include <cerrno>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

/// Samples further apart than this have idle time between them, of which nothing is known.
constexpr std::chrono::milliseconds longest_sample_gap{100};

const char* slice_name(FlowState state) {
  if (state == FlowState::slow_link) return "slow link";
  return state == FlowState::late_peer ? "late peer" : "flowing";
}

/// As a JSON string.
std::string track_name(const Flow& flow) {
  const char* path = flow.path == Path::shared_memory ? ", shared memory"
                     : flow.path == Path::backup      ? ", backup"
                                                      : "";
  const nlohmann::json name =
      fmt::format("{} (epoch {}, reactor {}, stream {}{})", printable(flow.peer.name), flow.epoch,
                  flow.reactor, flow.stream, path);
  return name.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string trace_events(const Flow& flow, std::size_t process) {
  std::string events = fmt::format(
      R"({{"ph":"M","pid":{0},"name":"process_name","args":{{"name":{1}}}}},)"
      R"({{"ph":"M","pid":{0},"tid":{0},"name":"thread_name","args":{{"name":"state"}}}})",
      process, track_name(flow));
  const auto add = [&](char phase, const char* name, auto time, const std::string& rest) {
    events += ",\n";
    events += fmt::format(R"({{"ph":"{0}","pid":{1},"tid":{1},"name":"{2}","ts":{3},{4}}})", phase,
                          process, name, time.count(), rest);
  };
  const std::vector<FlowSample>& samples = flow.samples;
  const auto continues = [&](std::size_t index) {
    return index > 0 && index < samples.size() && samples[index].time > samples[index - 1].time &&
           samples[index].time - samples[index - 1].time <= longest_sample_gap;
  };
  std::chrono::microseconds slice_start{};
  for (std::size_t index = 0; index < samples.size(); ++index) {
    const FlowSample& sample = samples[index];
    const FlowSample* next = continues(index + 1) ? &samples[index + 1] : nullptr;
    const auto count = [&](const char* name, const char* unit, std::uint64_t value) {
      add('C', name, sample.time, fmt::format(R"("args":{{"{}":{}}})", unit, value));
    };
    // A counter holds until its next event, so a rate goes at the start of its interval.
    const auto rate = [&](std::uint64_t FlowSample::*bytes) -> std::uint64_t {
      if (next == nullptr || next->*bytes < sample.*bytes) return 0;
      return (next->*bytes - sample.*bytes) * 1'000'000 / (next->time - sample.time).count();
    };
    count("send rate", "bytes/s", rate(&FlowSample::bytes_sent));
    count("receive rate", "bytes/s", rate(&FlowSample::bytes_received));
    count("backlog", "bytes", sample.backlog_bytes);
    if (flow.path != Path::shared_memory) {
      count("round trip", "us", sample.round_trip.count());
      count("retransmissions", "segments", sample.retransmissions);
      count("congested", "flag", sample.congested ? 1 : 0);
    }

    // A sample's state is that of the interval which it ends.
    if (!continues(index)) slice_start = sample.time;
    if (next == nullptr || (next->state != sample.state && continues(index))) {
      add('X', slice_name(sample.state), slice_start,
          fmt::format(R"("dur":{})", (sample.time - slice_start).count()));
      slice_start = sample.time;
    }
  }
  return events;
}

}  // namespace

Result<void> write_trace(std::span<const Flow> flows, const std::string& file) try {
  const std::string what = fmt::format("cannot write the trace to \"{}\"", printable(file));
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream(std::fopen(file.c_str(), "we"),
                                                         &std::fclose);
  if (stream == nullptr) return system_error(what, errno);
  int fault = 0;
  const auto put = [&](const std::string& text) {
    if (fault == 0 && std::fputs(text.c_str(), stream.get()) == EOF) fault = errno;
  };
  put("{\"traceEvents\":[\n");
  for (std::size_t index = 0; index < flows.size() && fault == 0; ++index) {
    if (index > 0) put(",\n");
    put(trace_events(flows[index], index + 1));
  }
  put("\n]}\n");
  if (std::fclose(stream.release()) != 0 && fault == 0) fault = errno;
  if (fault != 0) return system_error(what, fault);
  return {};
} catch (const std::bad_alloc&) {
  return out_of_memory(ErrorCode::system);
}

}  // namespace ferrule
