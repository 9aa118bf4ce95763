// The public calls, each put into a `Request` or composed from others.
#include <ferrule/communicator.h>

#include <algorithm>
#include <deque>

#include "collectives/caller.h"
#include "collectives/digest.h"
#include "collectives/ring/optimize.h"
#include "collectives/settings.h"
#include "engine/address.h"
#include "engine/diagnostics.h"

namespace ferrule {
namespace {

constexpr CallOptions among_survivors{.on_peer_loss = OnPeerLoss::retry};
constexpr std::size_t max_cause_bytes = 256;

Request with_counts(Request request, std::span<const std::size_t> counts,
                    std::span<const std::size_t> receive_counts = {}) {
  request.uneven = true;
  request.counts.assign(counts.begin(), counts.end());
  request.receive_counts.assign(receive_counts.begin(), receive_counts.end());
  return request;
}

Request poll(Purpose purpose) {
  return {.op = Op::max, .options = among_survivors, .purpose = purpose};
}

Request meeting(Purpose purpose) {
  return {.collective = Collective::barrier, .options = among_survivors, .purpose = purpose};
}

}  // namespace

Result<Communicator> Communicator::join(const JoinOptions& options) {
  const auto resolved = resolve_options(options);
  if (!resolved) return make_error(resolved.error().code, "join: {}", resolved.error().message);
  auto caller = detail::Caller::join(*resolved, false);
  if (!caller) return caller.error();
  return Communicator(std::move(*caller));
}

Communicator::Communicator(std::shared_ptr<detail::Caller> caller) : caller_(std::move(caller)) {}

Communicator::Communicator(Communicator&& other) noexcept = default;

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  Communicator taken(std::move(other));
  std::swap(caller_, taken.caller_);
  return *this;
}

Communicator::~Communicator() {
  if (caller_) close();
}

int Communicator::rank() const { return caller_->view()->rank; }
int Communicator::size() const { return caller_->view()->size(); }
Members Communicator::members() const { return caller_->view()->members; }
std::vector<int> Communicator::ring() const { return caller_->view()->epoch->ring(); }
std::vector<Flow> Communicator::flows() const { return caller_->flows(); }
Census Communicator::census() const { return caller_->census(); }
Statistics Communicator::statistics() const { return caller_->statistics(); }
void Communicator::close() { caller_->close(); }
void Communicator::abort() { caller_->abort(); }

Pending Communicator::count_waiting() {
  return Pending(caller_->submit(poll(Purpose::count_waiting)));
}

Pending Communicator::refuse(std::string_view cause) {
  return Pending(caller_->submit({.purpose = Purpose::refuse},
                                 invalid("{}", printable(cause.substr(0, max_cause_bytes)))));
}

Result<std::size_t> Communicator::admit_peers() {
  const auto before = caller_->wait(*caller_->submit(poll(Purpose::poll_newcomers)));
  if (!before) return before.error();
  if (before->waiting == 0) return std::size_t{0};
  const auto admitted = caller_->wait(*caller_->submit(meeting(Purpose::admit)));
  if (!admitted) return admitted.error();
  // A newcomer that fails or cannot be reached is evicted in here, and this call is retried.
  const auto after = caller_->wait(*caller_->submit(meeting(Purpose::welcome)));
  if (!after) return after.error();
  const auto is_new = [&old = *before->contributors](const Peer& peer) {
    return std::none_of(old.begin(), old.end(),
                        [&](const Peer& other) { return other.id == peer.id; });
  };
  const auto& members = *after->contributors;
  return static_cast<std::size_t>(std::count_if(members.begin(), members.end(), is_new));
}

Result<RingReport> Communicator::optimize_ring(std::chrono::seconds max_age) {
  return ferrule::optimize_ring(
      *caller_, std::clamp(max_age, {}, std::chrono::floor<std::chrono::seconds>(longest_wait)));
}

Result<Communicator> Communicator::split(int color, int key) {
  const auto view = caller_->view();
  const std::array<int, 2> own{color, key};
  std::vector<int> all(own.size() * view->size());
  const auto call = caller_->submit({.collective = Collective::all_gather,
                                     .input = borrow(own),
                                     .output = borrow_mut(all),
                                     .purpose = Purpose::split});
  if (const auto gathered = caller_->wait(*call); !gathered) return gathered.error();

  JoinOptions options = caller_->options();
  options.group = fmt::format("{}/{:016x}/{}", options.group.substr(0, 48),
                              digest_of_values(view->epoch->lineage, call->number), color);
  options.name = (*view->members)[view->rank].name;
  options.min_peers = 0;
  for (int rank = 0; rank < view->size(); ++rank)
    options.min_peers += all[own.size() * rank] == color;
  options.rank_key = std::int64_t{key} * std::int64_t{max_peers} + view->rank;
  // The others are on their way, so only one that has just died makes this run out.
  options.connect_timeout = options.join_timeout =
      3 * options.peer_timeout + options.connect_timeout;
  options.stop = caller_->abort_token();
  // An advertised port leads to the parent.
  for (std::string* advertised : {&options.advertise, &options.advertise_backup}) {
    if (!advertised->empty()) *advertised = Endpoint::parse(*advertised, 0)->host;
  }
  auto caller = detail::Caller::join(options, true);
  if (!caller) return make_error(caller.error().code, "split: {}", caller.error().message);
  return Communicator(std::move(*caller));
}

Pending Communicator::all_reduce(BorrowMut data, Op op, const CallOptions& options) {
  return all_reduce(as_borrow(data), data, op, options);
}

Pending Communicator::all_reduce(Borrow input, BorrowMut output, Op op,
                                 const CallOptions& options) {
  return Pending(caller_->submit({Collective::all_reduce, input, output, op, 0, options}));
}

std::vector<Result<Report>> Communicator::all_reduce_batch(std::span<const BorrowMut> buffers,
                                                           Op op, std::size_t max_in_flight,
                                                           const CallOptions& options) {
  std::vector<Result<Report>> outcomes;
  std::optional<Error> stop;
  if (max_in_flight == 0) stop = invalid("all_reduce_batch: `max_in_flight` is 0");
  if (options.quantize.residual.count > 0 && buffers.size() > 1) {
    stop = invalid("all_reduce_batch: several buffers cannot share one residual");
  }
  // Each call is made at the same point on every peer, so that all stop after the same one.
  std::deque<Pending> in_flight;
  for (std::size_t next = 0; outcomes.size() < buffers.size();) {
    for (; !stop && next < buffers.size() && in_flight.size() < max_in_flight; ++next) {
      in_flight.push_back(all_reduce(buffers[next], op, options));
    }
    if (in_flight.empty()) {
      outcomes.emplace_back(*stop);
      continue;
    }
    const Result<Report>& outcome = outcomes.emplace_back(std::move(in_flight.front()).wait());
    in_flight.pop_front();
    if (!outcome && !stop) {
      stop = make_error(outcome.error().code, "not started, after {}", outcome.error().message);
    }
  }
  return outcomes;
}

Pending Communicator::barrier(const CallOptions& options) {
  return Pending(caller_->submit({.collective = Collective::barrier, .options = options}));
}

Pending Communicator::broadcast(BorrowMut data, int root, const CallOptions& options) {
  return broadcast(as_borrow(data), data, root, options);
}

Pending Communicator::broadcast(Borrow input, BorrowMut output, int root,
                                const CallOptions& options) {
  return Pending(caller_->submit({Collective::broadcast, input, output, {}, root, options}));
}

Pending Communicator::reduce(Borrow input, BorrowMut output, Op op, int root,
                             const CallOptions& options) {
  return Pending(caller_->submit({Collective::reduce, input, output, op, root, options}));
}

Pending Communicator::all_gather(Borrow input, BorrowMut output, const CallOptions& options) {
  return Pending(caller_->submit({Collective::all_gather, input, output, {}, 0, options}));
}

Pending Communicator::all_gather(Borrow input, BorrowMut output,
                                 std::span<const std::size_t> counts, const CallOptions& options) {
  return Pending(caller_->submit(
      with_counts({Collective::all_gather, input, output, {}, 0, options}, counts)));
}

Pending Communicator::reduce_scatter(Borrow input, BorrowMut output, Op op,
                                     const CallOptions& options) {
  return Pending(caller_->submit({Collective::reduce_scatter, input, output, op, 0, options}));
}

Pending Communicator::reduce_scatter(Borrow input, BorrowMut output,
                                     std::span<const std::size_t> counts, Op op,
                                     const CallOptions& options) {
  return Pending(caller_->submit(
      with_counts({Collective::reduce_scatter, input, output, op, 0, options}, counts)));
}

Pending Communicator::gather(Borrow input, BorrowMut output, int root, const CallOptions& options) {
  return Pending(caller_->submit({Collective::gather, input, output, {}, root, options}));
}

Pending Communicator::scatter(Borrow input, BorrowMut output, int root,
                              const CallOptions& options) {
  return Pending(caller_->submit({Collective::scatter, input, output, {}, root, options}));
}

Pending Communicator::all_to_all(Borrow input, BorrowMut output, const CallOptions& options) {
  return Pending(caller_->submit({Collective::all_to_all, input, output, {}, 0, options}));
}

Pending Communicator::all_to_all(Borrow input, std::span<const std::size_t> send_counts,
                                 BorrowMut output, std::span<const std::size_t> receive_counts,
                                 const CallOptions& options) {
  return Pending(caller_->submit(with_counts(
      {Collective::all_to_all, input, output, {}, 0, options}, send_counts, receive_counts)));
}

Pending Communicator::scan(Borrow input, BorrowMut output, Op op, const CallOptions& options) {
  return Pending(caller_->submit({Collective::scan, input, output, op, 0, options}));
}

Pending Communicator::exclusive_scan(Borrow input, BorrowMut output, Op op,
                                     const CallOptions& options) {
  return Pending(caller_->submit({Collective::exclusive_scan, input, output, op, 0, options}));
}

Pending Communicator::send(const Send& message, const CallOptions& options) {
  return caller_->transmit(true, message.data, message.to, message.tag, options);
}

Pending Communicator::receive(const Receive& message, const CallOptions& options) {
  return caller_->transmit(false, as_borrow(message.data), message.from, message.tag, options);
}

std::vector<Result<Report>> Communicator::exchange(std::span<const Send> sends,
                                                   std::span<const Receive> receives,
                                                   const CallOptions& options) {
  std::vector<Pending> started;
  for (const Send& message : sends) started.push_back(send(message, options));
  for (const Receive& message : receives) started.push_back(receive(message, options));
  std::vector<Result<Report>> outcomes;
  outcomes.reserve(started.size());
  for (Pending& pending : started) outcomes.push_back(std::move(pending).wait());
  return outcomes;
}

}  // namespace ferrule
