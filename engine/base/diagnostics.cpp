#include "engine/base/diagnostics.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <system_error>

namespace ferrule {
namespace {
std::atomic<bool> debug_log{false};
}

void assertion_failed(const char* condition, const char* file, int line) {
  write_log(fmt::format("bug at {}:{}: {} does not hold", file, line, condition));
  std::abort();
}

Error system_error(std::string_view what, int number) {
  return make_error(ErrorCode::system, "{}: {}", what, std::generic_category().message(number));
}

void prepare_to_throw() {
  [[maybe_unused]] const volatile int touched = std::uncaught_exceptions();
}

std::string printable(std::string_view text) {
  std::string result(text);
  for (char& character : result) {
    if (static_cast<unsigned char>(character) < ' ' || character == '\x7f') character = '?';
  }
  return result;
}

void enable_debug_log() { debug_log.store(true, std::memory_order_relaxed); }

bool debug_log_enabled() { return debug_log.load(std::memory_order_relaxed); }

void write_log(std::string_view line) {
  std::fputs(fmt::format("ferrule[{}]: {}\n", ::getpid(), printable(line)).c_str(), stderr);
}

}  // namespace ferrule
