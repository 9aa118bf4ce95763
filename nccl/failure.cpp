#include "nccl/failure.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>

#include "nccl/text.h"

namespace ferrule::nccl {
namespace {

/// Its size is fixed, so that running out of memory can be reported too.
using Message = std::array<char, 1024>;

std::mutex last_message_mutex;
Message last_message{};

constexpr std::string_view level_names[] = {"none", "version", "warn", "info", "trace"};

Level level_from_environment() {
  const std::string name = lowered(environment_text("NCCL_DEBUG"));
  if (name == "abort") return Level::info;  // NCCL ranks it between INFO and TRACE.
  const auto* found = std::ranges::find(level_names, name);
  return found == std::end(level_names) ? Level::none : static_cast<Level>(found - level_names);
}

std::atomic<Level>& log_level() {
  static std::atomic<Level> level = level_from_environment();
  return level;
}

ncclResult_t code_of(ErrorCode code) {
  switch (code) {
    case ErrorCode::invalid_argument:
      return ncclInvalidArgument;
    case ErrorCode::system:
      return ncclSystemError;
    case ErrorCode::mismatch:
    case ErrorCode::closed:
      return ncclInvalidUsage;
    default:
      return ncclRemoteError;
  }
}

/// Made ahead of time, since copying it needs no memory.
const Failure* const no_memory = new Failure(ncclSystemError, "out of memory");

}  // namespace

Failure::Failure(const Error& error) : Failure(code_of(error.code), "{}", error.message) {}

Failure Failure::current() noexcept try {
  try {
    throw;
  } catch (const Failure& failure) {
    return failure;
  } catch (const Exception& error) {
    return Failure(Error{error.code(), error.what()});
  } catch (const std::bad_alloc&) {
    return *no_memory;
  } catch (const std::system_error& error) {
    return {ncclSystemError, "{}", error.what()};
  } catch (const std::exception& error) {
    return {ncclInternalError, "{}", error.what()};
  }
} catch (...) {
  return *no_memory;
}

ncclResult_t report(std::string_view source, const Failure& failure, Level from) noexcept {
  Message message{};
  fmt::format_to_n(message.data(), message.size() - 1, "{}: {}", source, failure.what());
  if (logs(from)) write_log(Level::warn, message.data());
  const std::lock_guard lock(last_message_mutex);
  last_message = message;
  return failure.code();
}

const char* last_error() noexcept {
  static thread_local Message copy;
  const std::lock_guard lock(last_message_mutex);
  copy = last_message;
  return copy.data();
}

bool logs(Level level) { return log_level() >= level; }

void write_log(Level level, std::string_view line) {
  // Scripts look for NCCL's own words.
  const char* word = level == Level::warn ? "WARN" : level == Level::trace ? "TRACE" : "INFO";
  char host[65] = "";
  ::gethostname(host, sizeof(host) - 1);
  std::fprintf(stderr, "%s:%d NCCL %s [Ferrule] %.*s\n", host, ::getpid(), word,
               static_cast<int>(line.size()), line.data());
}

void reset_log() { log_level() = level_from_environment(); }

}  // namespace ferrule::nccl
