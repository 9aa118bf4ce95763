#include "bench/backends/ferrule/ferrule_backend.h"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

#include "bench/harness/measure.h"

namespace ferrule::bench {

FerruleBackend::FerruleBackend(Communicator& communicator, const Options& options)
    : Backend(communicator.rank(), communicator.size()),
      communicator_(communicator),
      shared_buffers_(options.shared_buffers),
      call_options_{.on_peer_loss = options.resume     ? OnPeerLoss::resume
                                    : options.recovery ? OnPeerLoss::retry
                                                       : OnPeerLoss::fail,
                    .restore = options.restore,
                    .scale = scale_of(rank),
                    .quantize = {options.cases.front().codec, options.rounding}} {
  if (!options.optimize_ring) return;
  barrier();
  const Clock::time_point start = Clock::now();
  const std::size_t probes = communicator.optimize_ring().value().probes;
  optimization_ = {Microseconds(Clock::now() - start).count(), probes};
  maximum({&optimization_->time_us, 1});
}

Operation FerruleBackend::prepare(const Call& call) {
  return {[this, call] { run(call).value(); }, call.output};
}

std::shared_ptr<std::byte> FerruleBackend::allocate(std::size_t bytes) {
  if (!shared_buffers_) return nullptr;
  using Bytes = Buffer<std::uint8_t>;
  const auto buffer = std::make_shared<Bytes>(Bytes::allocate_shared(bytes).value());
  return {buffer, reinterpret_cast<std::byte*>(buffer->data())};
}

void FerruleBackend::barrier() {
  const bool fails = call_options_.on_peer_loss == OnPeerLoss::fail;
  communicator_.barrier({fails ? OnPeerLoss::fail : OnPeerLoss::retry}).wait().value();
}

void FerruleBackend::maximum(std::span<double> values) {
  communicator_.all_reduce(borrow_mut(values), Op::max).wait().value();
}

std::optional<History> FerruleBackend::history() {
  History history{communicator_.ring(), optimization_, communicator_.statistics().failovers,
                  attempts_};
  communicator_.all_reduce(borrow_mut(&history.failovers, 1), Op::sum).wait().value();
  communicator_.all_reduce(borrow_mut(&history.attempts, 1), Op::max).wait().value();
  return history;
}

Result<Report> FerruleBackend::run(const Call& call, const Location& location) {
  call_options_.stream = location.stream;
  call_options_.stream_ordered = location.stream_ordered;
  Result<Report> report = dispatch(call, location.memory);
  if (report) attempts_ = std::max(attempts_, report->attempts);
  return report;
}

Result<Report> FerruleBackend::dispatch(const Call& call, MemoryKind memory) {
  const Borrow input{call.input, call.input_count(), call.type, memory};
  const BorrowMut output{call.output, call.output_count(), call.type, memory};
  switch (call.collective) {
    case Collective::all_reduce:
      if (call.in_place) return communicator_.all_reduce(output, call.op, call_options_).wait();
      return communicator_.all_reduce(input, output, call.op, call_options_).wait();
    case Collective::all_gather:
      return communicator_.all_gather(input, output, call_options_).wait();
    case Collective::reduce_scatter:
      return communicator_.reduce_scatter(input, output, call.op, call_options_).wait();
    case Collective::broadcast:
      if (call.in_place) return communicator_.broadcast(output, call.root, call_options_).wait();
      return communicator_.broadcast(input, output, call.root, call_options_).wait();
    case Collective::reduce:
      return communicator_.reduce(input, output, call.op, call.root, call_options_).wait();
    case Collective::gather:
      return communicator_.gather(input, output, call.root, call_options_).wait();
    case Collective::scatter:
      return communicator_.scatter(input, output, call.root, call_options_).wait();
    case Collective::all_to_all:
      return communicator_.all_to_all(input, output, call_options_).wait();
    case Collective::scan:
      return communicator_.scan(input, output, call.op, call_options_).wait();
    case Collective::sendrecv: {
      const Send send{input, next()};
      const Receive receive{output, previous()};
      const auto outcomes = communicator_.exchange({&send, 1}, {&receive, 1}, call_options_);
      return outcomes.front() ? outcomes.back() : outcomes.front();
    }
    case Collective::barrier:
      break;
  }
  return communicator_.barrier(call_options_).wait();
}

Communicator join_group(const Options& options, JoinOptions join) {
  join.min_peers = options.peers;
  join.join_timeout = join.call_timeout = join.master_timeout = options.timeout;
  join.connect_timeout = std::min(join.connect_timeout, options.timeout);
  join.peer_timeout = std::min(join.peer_timeout, options.timeout / 2);
  Communicator communicator = Communicator::join(join).value();
  if (communicator.size() != options.peers) {
    throw std::runtime_error(fmt::format("the group has {} peers, but --peers is {}",
                                         communicator.size(), options.peers));
  }
  return communicator;
}

void start_local_group(Children& children, const Options& options,
                       const std::function<void(Communicator&)>& body) {
  const Pipe<Text> address;
  children.start_server("master", [&] {
    const Master master = Master::start({.listen = "127.0.0.1:0"}).value();
    address.send(to_text(master.address()));
    while (true) pause();
  });
  JoinOptions join = options.join;
  join.master = children.receive(address).data();
  join.port = 0;
  children.start_peers([&](int index) {
    join.name = std::to_string(index);
    join.rank_key = index;
    // Reactors do not inherit a binding to one core, as the other libraries' threads do.
    if (options.pin) join.cores.assign(join.reactors, checked(sched_getcpu(), "sched_getcpu"));
    Communicator communicator = join_group(options, join);
    body(communicator);
  });
}

void run_peers(const Options& options, const std::function<void(Communicator&)>& body) {
  if (!options.join.master.empty()) {
    Communicator communicator = join_group(options, options.join);
    return body(communicator);
  }
  Children children(options);
  start_local_group(children, options, body);
  children.wait();
}

}  // namespace ferrule::bench
