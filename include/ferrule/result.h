// Failures are values.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <tl/expected.hpp>
#include <utility>

namespace ferrule {

enum class ErrorCode : std::uint8_t {
  invalid_argument = 1,  ///< This peer's own input was refused.
  system = 2,            ///< The operating system refused something: memory, a port, a thread.
  unreachable = 3,       ///< No master answered, or two peers that both stay cannot connect.
  protocol = 4,          ///< The other end is not Ferrule, or speaks another version.
  timeout = 5,           ///< The deadline passed. A collective failed alike on every peer.
  mismatch = 6,          ///< The peers made different calls. It failed alike on every peer.
  peer_lost = 7,         ///< The members changed. It failed alike on every survivor.
  interrupted = 8,       ///< A link broke during a call that cannot be run again.
  outcome_unknown = 9,   ///< This peer is out of the group (evicted, aborted or cut off).
  closed = 10,           ///< The communicator was closed before the call.
  no_state = 11,  ///< `sync` found no member with a valid state to send. It failed on every peer.
};

struct Error {
  ErrorCode code = ErrorCode::invalid_argument;
  std::string message;  ///< Names the operation, the peer and the cause.
};

/// Thrown by `Result::value()` on a failure, and by nothing else.
class Exception : public std::runtime_error {
 public:
  explicit Exception(const Error& error) : std::runtime_error(error.message), code_(error.code) {}
  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

/// A `T` or an `Error`, with the interface of `std::expected`.
template <class T>
class [[nodiscard]] Result : public tl::expected<T, Error> {
 public:
  using tl::expected<T, Error>::expected;
  Result() = default;
  Result(Error error) : tl::expected<T, Error>(tl::unexpect, std::move(error)) {}

  decltype(auto) value() & {
    throw_if_failed();
    if constexpr (!std::is_void_v<T>) return **this;
  }
  decltype(auto) value() const& {
    throw_if_failed();
    if constexpr (!std::is_void_v<T>) return **this;
  }
  T value() && {
    throw_if_failed();
    if constexpr (!std::is_void_v<T>) return std::move(**this);
  }

 private:
  void throw_if_failed() const {
    if (!this->has_value()) throw Exception(this->error());
  }
};

}  // namespace ferrule
