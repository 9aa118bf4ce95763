#include "tests/support/cluster.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <thread>

namespace ferrule::test {
namespace {

constexpr int master_started = std::tuple_size_v<Flags> - 1;

Flags& make_flags() {
  return *new (::mmap(nullptr, sizeof(Flags), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
                      -1, 0)) Flags{};
}

bool has_failed(int status) { return !WIFEXITED(status) || WEXITSTATUS(status) != 0; }

}  // namespace

void become_nobody() {
  constexpr uid_t nobody = 65534;
  if (::getuid() != 0) return;
  EXPECT_EQ(::setgid(nobody), 0);
  EXPECT_EQ(::setuid(nobody), 0);
  // A change of user clears both, and LeakSanitizer needs the second.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::prctl(PR_SET_DUMPABLE, 1);
}

void deny_system_call(long number) {
  sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<std::uint32_t>(number), 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
  const sock_fprog program{std::size(rules), rules};
  ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  ASSERT_EQ(::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program),
            0);
}

void eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + 60s;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) {
      ADD_FAILURE() << "a condition did not come true";
      std::_Exit(1);
    }
    std::this_thread::sleep_for(1ms);
  }
}

Resources Resources::now() {
  const auto count = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  };
  return {count("/proc/self/task"), count("/proc/self/fd")};
}

Descriptor reserve_port(const std::string& host) {
  const Address any_port = Address::numeric(host).value();
  Descriptor socket(::socket(any_port.family(), SOCK_STREAM, 0));
  EXPECT_EQ(::bind(socket.get(), any_port.data(), any_port.length()), 0);
  const int on = 1;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  return socket;
}

Cluster::Cluster(const std::string& host, const MasterOptions& master_options)
    : flags(make_flags()), reservation_(reserve_port(host)) {
  options = {.master = local_address(reservation_).text(),
             .connect_timeout = 30s,
             .join_timeout = 60s,
             .peer_timeout = 30s,
             .master_timeout = 60s,
             .call_timeout = 60s,
             .port = 0,
             .transport = Transport::tcp};
  options.secret = master_options.secret;
  start_master(master_options);
}

Cluster::~Cluster() {
  // After a failure the others may be waiting for something that will never come.
  while (!children_.empty() && !testing::Test::HasFailure()) {
    siginfo_t ended{};
    ::waitid(P_ALL, 0, &ended, WEXITED | WNOWAIT);
    await(ended.si_pid);
  }
  while (!children_.empty()) kill(children_.back());
  while (!services_.empty()) kill(services_.back());
  ::munmap(&flags, sizeof(Flags));
}

pid_t Cluster::spawn(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = ::fork();
  if (child != 0) return children_.emplace_back(child);
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    body();
  } catch (const std::exception& exception) {
    ADD_FAILURE() << exception.what();
  }
  std::exit(testing::Test::HasFailure() ? 1 : 0);
}

pid_t Cluster::spawn_service(const std::function<void()>& body) {
  services_.push_back(spawn(body));
  children_.pop_back();
  return services_.back();
}

JoinOptions Cluster::options_for(int index, std::size_t min_peers) const {
  JoinOptions own = options;
  own.name = "peer-" + std::to_string(index);
  own.rank_key = index;
  own.min_peers = min_peers;
  if (adjust) adjust(index, own);
  return own;
}

std::vector<pid_t> Cluster::spawn_group(int peers, const std::function<void(Communicator&)>& body) {
  std::vector<pid_t> group(peers);
  Flags& joined = make_flags();
  for (int index = 0; index < peers; ++index) {
    group[index] = spawn([&] {
      Communicator comm = Communicator::join(options_for(index, peers)).value();
      // A founder that dies before the others' `join` has returned makes them wait for another.
      ++joined[0];
      eventually([&] { return joined[0] == peers; });
      body(comm);
    });
  }
  ::munmap(&joined, sizeof(Flags));
  return group;
}

int Cluster::reap(pid_t child) {
  int status = 0;
  ::waitpid(child, &status, 0);
  std::erase(children_, child);
  std::erase(services_, child);
  return status;
}

void Cluster::await(pid_t child) {
  const int status = reap(child);
  EXPECT_FALSE(has_failed(status)) << "process " << child << " ended with status " << status;
}

void Cluster::kill(pid_t child) {
  ::kill(child, SIGKILL);
  const int status = reap(child);
  EXPECT_TRUE(!has_failed(status) || WTERMSIG(status) == SIGKILL) << "status " << status;
}

void Cluster::await_death(pid_t child) { EXPECT_EQ(WTERMSIG(reap(child)), SIGKILL); }

void Cluster::freeze(pid_t child) {
  ::kill(child, SIGSTOP);
  siginfo_t stopped{};
  ::waitid(P_PID, child, &stopped, WSTOPPED | WEXITED | WNOWAIT);
}

void Cluster::start_master(MasterOptions master_options) {
  master_options.listen = options.master;
  flags[master_started] = 0;
  master_ = spawn_service([&] {
    const Master master = Master::start(master_options).value();
    flags[master_started] = 1;
    while (true) ::pause();
  });
  await_flag(master_started);
}

void Cluster::kill_master() { kill(std::exchange(master_, 0)); }

void Cluster::await_flag(int flag, int count) const {
  eventually([&] { return flags[flag] >= count; });
}

void expect_working(Communicator& comm) {
  int value = comm.rank() + 1;
  const int size = comm.size();
  EXPECT_TRUE(succeeds(comm.all_reduce(borrow_mut(&value, 1), Op::sum).wait()));
  EXPECT_EQ(value, size * (size + 1) / 2);
}

void grow_to(Communicator& comm, int size) {
  eventually([&] {
    if (comm.size() < size) comm.admit_peers().value();
    return comm.size() >= size;
  });
}

Descriptor listen_for_children() {
  return Descriptor(::dup(listen_on(Address::numeric("127.0.0.1").value()).value().get()));
}

Descriptor connect_blocking(const std::string& address) {
  const Address target = Address::numeric(address).value();
  Descriptor socket(::socket(target.family(), SOCK_STREAM, 0));
  EXPECT_EQ(::connect(socket.get(), target.data(), target.length()), 0);
  return socket;
}

}  // namespace ferrule::test
