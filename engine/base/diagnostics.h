// Errors for the world's faults, assertions for ours, and the debug log.
#pragma once

#include <ferrule/result.h>
#include <fmt/format.h>

#include <string>
#include <string_view>

#define FERRULE_ASSERT(condition) \
  ((condition) ? void() : ::ferrule::assertion_failed(#condition, __FILE__, __LINE__))

namespace ferrule {

[[noreturn]] void assertion_failed(const char* condition, const char* file, int line);

template <class... Args>
Error make_error(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

template <class... Args>
Error invalid(fmt::format_string<Args...> format, Args&&... args) {
  return make_error(ErrorCode::invalid_argument, format, std::forward<Args>(args)...);
}

/// "`what`: the meaning of `number`".
Error system_error(std::string_view what, int number);

/// Its message is short enough to need no allocation, and nor does a copy.
inline Error out_of_memory(ErrorCode code) noexcept { return {code, "out of memory"}; }

/// A thread's first exception allocates its record of exceptions, and the C library ends the
/// process if that fails. So a thread calls this while it still has memory.
void prepare_to_throw();

/// `text` with its control characters replaced, so that it cannot forge a line or move a cursor.
std::string printable(std::string_view text);

/// The log is one for the process, and stays on once anybody has asked for it.
void enable_debug_log();
bool debug_log_enabled();
void write_log(std::string_view line);

template <class... Args>
void log_debug(fmt::format_string<Args...> format, Args&&... args) {
  if (debug_log_enabled()) write_log(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace ferrule
