// Descriptors and the errors of system calls.
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <climits>
#include <optional>
#include <string>
#include <system_error>
#include <type_traits>

namespace ferrule::bench {

template <class Status>
Status checked(Status status, const char* what) {
  if (status < 0) throw std::system_error(errno, std::generic_category(), what);
  return status;
}

/// A line of text that fits in a Pipe.
using Text = std::array<char, 1024>;

inline Text to_text(const std::string& string) {
  Text text{};
  string.copy(text.data(), text.size() - 1);
  return text;
}

/// Carries values to a parent from the children that it forks afterwards.
template <class T>
class Pipe {
  // So that the writes of several children cannot interleave.
  static_assert(std::is_trivially_copyable_v<T> && sizeof(T) <= PIPE_BUF);

 public:
  Pipe() { checked(pipe2(ends_, O_CLOEXEC), "pipe"); }
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe() {
    close(ends_[0]);
    close(ends_[1]);
  }

  void send(const T& value) const { checked(write(ends_[1], &value, sizeof value), "write"); }

  [[nodiscard]] std::optional<T> receive(std::chrono::milliseconds patience) const {
    pollfd readable{ends_[0], POLLIN, 0};
    if (checked(poll(&readable, 1, static_cast<int>(patience.count())), "poll") == 0) return {};
    T value;
    checked(read(ends_[0], &value, sizeof value), "read");
    return value;
  }

 private:
  int ends_[2] = {};
};

}  // namespace ferrule::bench
