// Errors and the log. A failure is thrown inside this library, and becomes a code at its edge.
#pragma once

#include <ferrule/result.h>
#include <fmt/format.h>

#include <exception>
#include <memory>
#include <string>

#include "nccl/abi.h"

namespace ferrule::nccl {

/// Its copies share the message across threads. A `std::runtime_error` would count them inside the
/// C++ library, where ThreadSanitizer cannot see it.
class Failure : public std::exception {
 public:
  template <class... Values>
  Failure(ncclResult_t code, fmt::format_string<Values...> format, Values&&... values)
      : message_(std::make_shared<const std::string>(
            fmt::format(format, std::forward<Values>(values)...))),
        code_(code) {}
  explicit Failure(const Error& error);
  // There is no move, which would leave one without a message.
  Failure(const Failure&) = default;
  Failure& operator=(const Failure&) = default;

  /// The exception that is being handled, of whatever type.
  static Failure current() noexcept;

  [[nodiscard]] ncclResult_t code() const { return code_; }
  [[nodiscard]] const char* what() const noexcept override { return message_->c_str(); }

 private:
  std::shared_ptr<const std::string> message_;
  ncclResult_t code_;
};

/// Refuses an argument unless the condition holds.
template <class... Values>
void require(bool condition, fmt::format_string<Values...> format, Values&&... values) {
  if (!condition) throw Failure(ncclInvalidArgument, format, std::forward<Values>(values)...);
}

template <class T>
T& required(T* pointer, std::string_view role) {
  if (pointer == nullptr) throw Failure(ncclInvalidArgument, "the {} is a null pointer", role);
  return *pointer;
}

/// Checks that one of NCCL's initializers has filled in at least the first `bytes`.
template <class Config>
void check_initialized(const Config& config, std::size_t bytes, std::string_view initializer) {
  require(config.magic == NCCL_API_MAGIC && config.size >= bytes,
          "the configuration was not made with {}", initializer);
}

/// The values of NCCL_DEBUG.
enum class Level : std::uint8_t { none, version, warn, info, trace };

/// Logs the failure from that level on, keeps it for `ncclGetLastError`, and returns its code.
ncclResult_t report(std::string_view source, const Failure& failure,
                    Level from = Level::warn) noexcept;

/// The last that any thread reported. It stays valid until this thread asks again.
const char* last_error() noexcept;

/// Runs the body of an exported function, which returns a code or nothing.
template <class Body>
ncclResult_t guarded(const char* function, const Body& body) noexcept try {
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    return ncclSuccess;
  } else {
    return body();
  }
} catch (...) {
  return report(function, Failure::current());
}

bool logs(Level level);
void write_log(Level level, std::string_view line);
/// Reads NCCL_DEBUG again.
void reset_log();

template <class... Values>
void log(Level level, fmt::format_string<Values...> format, Values&&... values) {
  if (logs(level)) write_log(level, fmt::format(format, std::forward<Values>(values)...));
}

}  // namespace ferrule::nccl
