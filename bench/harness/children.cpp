#include "bench/harness/children.h"

#include <fmt/format.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace ferrule::bench {
namespace {

std::string peer_name(int index) { return fmt::format("peer {}", index); }

// Counts round the cores that this process may use.
void pin_to_core(int index) {
  cpu_set_t cores;
  checked(sched_getaffinity(0, sizeof cores, &cores), "sched_getaffinity");
  int skip = index % CPU_COUNT(&cores);
  int core = 0;
  while (!CPU_ISSET(core, &cores) || skip-- > 0) ++core;
  CPU_ZERO(&cores);
  CPU_SET(core, &cores);
  checked(sched_setaffinity(0, sizeof cores, &cores), "sched_setaffinity");
}

}  // namespace

Children::~Children() {
  for (const Child& child : children_) kill(child.pid, SIGKILL);
  for (const Child& child : children_) waitpid(child.pid, nullptr, 0);
}

void Children::start(const std::string& name, Role role, const std::function<void()>& body) {
  const pid_t parent = getpid();
  std::fflush(nullptr);
  if (const pid_t pid = checked(fork(), "fork"); pid != 0) {
    children_.push_back({pid, name, role});
    return;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(EXIT_FAILURE);
  try {
    body();
  } catch (const std::exception& error) {
    errors_.send(to_text(fmt::format("{}: {}", name, error.what())));
    _exit(EXIT_FAILURE);
  }
  // Not _exit, which would skip the sanitizers' verdict.
  std::exit(EXIT_SUCCESS);
}

void Children::start_server(const std::string& name, const std::function<void()>& body) {
  start(name, Role::server, body);
}

void Children::start_peers(const std::function<void(int)>& body) {
  for (int index = 0; index < options_.peers; ++index) {
    start(peer_name(index), Role::peer, [&] {
      if (options_.pin) pin_to_core(index);
      body(index);
    });
  }
}

void Children::sacrifice(int index, int signal) {
  for (Child& child : children_) {
    if (child.name != peer_name(index)) continue;
    child.role = Role::victim;
    checked(kill(child.pid, signal), "kill");
  }
}

void Children::wait() {
  const auto is_peer = [](const Child& child) { return child.role == Role::peer; };
  while (std::any_of(children_.begin(), children_.end(), is_peer)) reap(true);
}

bool Children::reap(bool block) {
  int status = 0;
  const pid_t pid = checked(waitpid(-1, &status, block ? 0 : WNOHANG), "waitpid");
  const auto found = std::find_if(children_.begin(), children_.end(),
                                  [pid](const Child& child) { return child.pid == pid; });
  if (found == children_.end()) return false;
  const Child child = *found;
  children_.erase(found);
  if (status == 0 || child.role == Role::victim) return true;

  if (WIFSIGNALED(status)) {
    throw std::runtime_error(fmt::format("{} died of signal {} ({})", child.name, WTERMSIG(status),
                                         strsignal(WTERMSIG(status))));
  }
  // The first error is the likeliest to be the cause of the others.
  const auto error = errors_.receive(std::chrono::milliseconds(0));
  throw std::runtime_error(
      error ? error->data()
            : fmt::format("{} ended with status {}", child.name, WEXITSTATUS(status)));
}

}  // namespace ferrule::bench
