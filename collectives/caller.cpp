#include "collectives/caller.h"

#include "collectives/node.h"
#include "cuda/copier.h"
#include "engine/diagnostics.h"

namespace ferrule::detail {
namespace {

/// Up to this size, two thread wake-ups are a part of an operation's time that is worth saving.
constexpr std::size_t max_brief_bytes = 4 * mib;
constexpr Duration interrupt_interval = std::chrono::milliseconds(50);

/// In place, the larger of the two covers the other.
Result<void> take_loans(Operation& operation, std::span<const std::byte> read,
                        std::span<const std::byte> written,
                        std::span<const std::byte> residual = {}) {
  auto reading = Loan::take(read, Loan::Access::read);
  if (!reading) return reading.error();
  auto writing = Loan::take(written, Loan::Access::write);
  if (!writing) return writing.error();
  auto carrying = Loan::take(residual, Loan::Access::write);
  if (!carrying) return carrying.error();
  operation.loans = {std::move(*reading), std::move(*writing), std::move(*carrying)};
  return {};
}

Result<void> check(CollectiveCall& call) {
  Request& request = call.request;
  const View* view = call.view.get();
  if (auto valid = request.validate(view ? view->rank : 0, view ? view->size() : 1); !valid) {
    return valid;
  }
  const auto input = bytes_of(request.input);
  const auto output = bytes_of(as_borrow(request.output));
  const auto residual = bytes_of(request.options.quantize.residual);
  if (!request.in_place()) return take_loans(call, input, output, residual);
  return take_loans(call, {}, input.size() > output.size() ? input : output, residual);
}

Error inherited_error() {
  return {ErrorCode::closed, "the communicator belongs to the parent of this process"};
}

std::string left_after(const Error& cause) {
  return fmt::format("{}; this peer has left the group", cause.message);
}

}  // namespace

Caller::Caller(JoinOptions options)
    : options_(std::move(options)),
      copier_(std::make_unique<cuda::Copier>([this](const Error& error) {
        reactors_[0]->post([this, error] { node_->abort(left_after(error)); });
      })) {}

Result<std::shared_ptr<Caller>> Caller::join(const JoinOptions& options, bool derived) {
  const auto secret = options.secret.empty() ? SecretPtr() : Secret::load(options.secret, {});
  if (!secret) return secret.error();
  std::shared_ptr<Caller> caller(new Caller(options));
  for (std::size_t index = 0; index < options.reactors; ++index) {
    auto reactor =
        Reactor::start({options.engine, options.cores.empty() ? -1 : options.cores[index]});
    if (!reactor) return reactor.error();
    caller->reactors_.push_back(std::move(*reactor));
  }
  caller->reactors_[0]->call([&] {
    caller->node_ = std::make_unique<Node>(caller->reactors_, options, *secret, derived);
  });

  // The members answer this from `admit_peers`. Until it has passed, the links are unproven. The
  // newcomer's own patience is `join_timeout`, and must not time the members' call out.
  const auto welcome =
      caller->submit({.collective = Collective::barrier,
                      .options = {.on_peer_loss = OnPeerLoss::retry, .timeout = longest_wait},
                      .purpose = Purpose::welcome});
  const std::stop_callback on_stop(options.stop, [raw = caller.get()] { raw->abort(); });
  if (const auto joined = caller->wait(*welcome); !joined) {
    caller->abort();
    return joined.error();
  }
  return caller;
}

Caller::~Caller() {
  if (inherited()) {
    // Their threads are the parent's, and closing their sockets would end its connections.
    std::ignore = node_.release();
    std::ignore = copier_.release();
    for (auto& reactor : reactors_) std::ignore = reactor.release();
  } else if (node_) {
    copier_->stop();
    reactors_[0]->call([this] { node_.reset(); });
  }
}

Result<TimePoint> Caller::deadline_for(const CallOptions& options) const {
  const std::chrono::milliseconds timeout = options.timeout.value_or(options_.call_timeout);
  if (timeout.count() <= 0) return invalid("a timeout of {} ms is not positive", timeout.count());
  return Clock::now() + std::min(timeout, longest_wait);
}

Result<std::shared_ptr<cuda::Lease>> Caller::lease_for(const Placement& placement,
                                                       CudaStream stream) {
  const std::optional<int> device = placement.device();
  if (!device) return std::shared_ptr<cuda::Lease>();
  if (inherited()) return inherited_error();
  return cuda::Lease::take(*copier_, *device, stream);
}

Error Caller::drop_out(std::string_view call, const Error& cause) {
  if (inherited()) return inherited_error();
  abort(left_after(cause));
  return make_error(cause.code, "{}: {}", call, left_after(cause));
}

/// Checks where the buffers lie, and takes a lease if any is on a device.
Result<void> Caller::reach(Operation& operation, CudaStream stream,
                           std::initializer_list<std::pair<Borrow, std::string_view>> buffers) {
  Placement placement;
  for (const auto& [borrow, role] : buffers) {
    if (auto placed = placement.add(borrow, role); !placed) return placed;
  }
  auto lease = lease_for(placement, stream);
  if (!lease) return lease.error();
  operation.lease = std::move(*lease);
  return {};
}

template <class Kind>
void Caller::hand_over(const std::shared_ptr<Kind>& operation, std::size_t bytes) {
  if (inherited()) return;
  // Only io_uring sends without copying, and a guest does not use it.
  operation->brief =
      bytes <= max_brief_bytes && options_.zero_copy != ZeroCopy::always && !operation->lease;
  auto task = [node = node_.get(), operation] { node->submit(operation); };
  operation->brief ? reactors_[0]->visit(std::move(task)) : reactors_[0]->post(std::move(task));
}

std::shared_ptr<CollectiveCall> Caller::submit(Request request, const Result<void>& refusal) {
  auto call = std::make_shared<CollectiveCall>(std::move(request), options_.algorithm);
  call->caller = shared_from_this();
  call->view = view();
  call->roster = call->view ? call->view->epoch->roster : 0;
  if (call->is_poll()) {
    call->request.input = borrow(call->ballot);
    call->request.output = borrow_mut(call->tally);
  }
  Request& arguments = call->request;
  call->retry = arguments.options.on_peer_loss == OnPeerLoss::retry;
  if (arguments.purpose == Purpose::admit) call->ends_epoch = Testimony::Cause::admit;
  if (arguments.purpose == Purpose::reorder) call->ends_epoch = Testimony::Cause::reorder;

  const Result<TimePoint> deadline = deadline_for(arguments.options);
  Result<void> valid = deadline ? refusal : Result<void>(deadline.error());
  if (valid) valid = check(*call);
  if (!valid) {
    call->refusal = valid.error();
    hand_over(call, 0);
    return call;
  }
  call->deadline = *deadline;
  call->repeatable = arguments.options.restore || !arguments.overwrites_input();
  const Borrow output = as_borrow(arguments.output);
  valid = reach(*call, arguments.options.stream,
                {{arguments.input, "input"},
                 {output, "output"},
                 {as_borrow(arguments.options.quantize.residual), "residual"}});
  if (!valid) {
    call->complete(drop_out(call->name(), valid.error()));
    return call;
  }
  if (is_on_device(output) && arguments.commits_early()) {
    call->mirror.resize(bytes_of(output).size());
    call->mirrored = bytes_of(arguments.output).data();
    arguments.output = {call->mirror.data(), output.count, output.type};
  }
  hand_over(call, std::max(bytes_of(arguments.input).size(), bytes_of(arguments.output).size()));
  return call;
}

Pending Caller::transmit(bool sending, const Borrow& data, int rank, std::uint64_t tag,
                         const CallOptions& options) {
  auto call = std::make_shared<Transmission>();
  call->caller = shared_from_this();
  call->view = view();
  call->sending = sending;
  call->data = data;
  call->tag = tag;
  const bool named = sending || rank != any_rank;
  if (named && (rank < 0 || rank >= call->view->size())) {
    call->complete(invalid("{} rank {}: the ranks are 0 to {}",
                           sending ? "send to" : "receive from", rank, call->view->size() - 1));
    return Pending(call);
  }
  if (named) call->peer = (*call->view->members)[rank].id;

  const Result<TimePoint> deadline = deadline_for(options);
  Result<void> valid = deadline ? check_borrow(data, "buffer") : Result<void>(deadline.error());
  if (valid) {
    valid = sending ? take_loans(*call, bytes_of(data), {}) : take_loans(*call, {}, bytes_of(data));
  }
  if (!valid) {
    call->fail(valid.error().code, valid.error().message);
  } else if (const auto reached = reach(*call, options.stream, {{data, "buffer"}}); !reached) {
    call->complete(drop_out(sending ? "send" : "receive", reached.error()));
  } else {
    call->deadline = *deadline;
    hand_over(call, bytes_of(data).size());
  }
  return Pending(call);
}

/// The outcome may be known while the copier still drains or restores.
void Caller::settle_device(Operation& operation) {
  const auto lease = std::move(operation.lease);
  if (inherited()) return cuda::Lease::abandon(lease);
  if (operation.outcome && operation.mirrored != nullptr) {
    lease->copy({cuda::Direction::to_device, operation.mirrored, operation.mirror.data(),
                 operation.mirror.size()});
  }
  if (const auto copied = lease->finish(); !copied) {
    operation.outcome = make_error(ErrorCode::outcome_unknown,
                                   "the call's device memory is in an unknown state: {}",
                                   left_after(copied.error()));
  }
}

bool Caller::await(const Latch& latch, TimePoint deadline) {
  while (options_.interrupt && !aborted_.stop_requested() && Clock::now() < deadline) {
    if (latch.wait_until(std::min(deadline, Clock::now() + interrupt_interval))) return true;
    if (options_.interrupt()) abort("this peer was interrupted");
  }
  return latch.wait_until(deadline);
}

bool Caller::await(const Operation& operation, TimePoint deadline) {
  if (operation.done.is_set() || inherited()) return true;
  if (operation.brief) reactors_[0]->drive(operation.done);
  return await(operation.done, deadline);
}

Result<Report> Caller::wait(Operation& operation) {
  await(operation, never);
  if (!operation.done.is_set()) operation.outcome = inherited_error();
  if (operation.lease) settle_device(operation);
  operation.loans = {};
  operation.caller.reset();
  const auto view = operation.learned ? learn(operation.learned) : operation.view;
  if (!operation.outcome) return operation.outcome.error();
  Report report = operation.report;
  report.contributors = view->members;
  return report;
}

/// The view of that epoch, which becomes the current one unless a later one has been seen.
std::shared_ptr<const View> Caller::learn(const EpochPtr& epoch) {
  const std::lock_guard lock(view_mutex_);
  if (view_ && view_->epoch->roster == epoch->roster) {
    if (view_->epoch->number < epoch->number)
      view_ = std::make_shared<const View>(View{epoch, view_->rank, view_->members});
    return view_;
  }
  auto members = std::make_shared<std::vector<Peer>>();
  for (const Member& member : epoch->members)
    members->push_back({member.id, member.name, member.site});
  auto view = std::make_shared<const View>(View{epoch, epoch->rank_of(node_->id()), members});
  if (!view_ || view_->epoch->roster < epoch->roster) view_ = view;
  return view;
}

std::shared_ptr<const View> Caller::view() const {
  const std::lock_guard lock(view_mutex_);
  return view_;
}

void Caller::close() {
  if (inherited()) return;
  reactors_[0]->post([this] { node_->leave(); });
  await(node_->out());
}

void Caller::abort(const std::string& cause) {
  if (inherited()) return;
  aborted_.request_stop();
  reactors_[0]->call([&] { node_->abort(cause); });
}

Census Caller::census() const { return node_->census(); }

std::vector<Flow> Caller::flows() const {
  return inherited() ? std::vector<Flow>() : node_->flows();
}

bool Caller::in_node(const std::function<void(Node&)>& task) {
  if (inherited()) return false;
  reactors_[0]->call([&] { task(*node_); });
  return true;
}

Statistics Caller::statistics() const {
  Statistics total{.engine = reactors_[0]->engine(), .pinned_bytes = copier_->pinned_bytes()};
  for (const auto& reactor : reactors_) {
    const Counters& counters = reactor->counters();
    total.registered_sends += counters.registered_sends.get();
    total.registered_receives += counters.registered_receives.get();
    total.zero_copy_sends += counters.zero_copy_sends.get();
    total.zero_copy_dropped += counters.zero_copy_dropped.get();
    total.shared_memory_bytes += counters.shared_memory_bytes.get();
    total.staging_bytes += counters.staging_bytes.get();
    total.undo_bytes += counters.undo_bytes.get();
    total.failovers += counters.failovers.get();
    total.resent_frames += counters.resent_frames.get();
    total.corrupt_frames += counters.corrupt_frames.get();
    total.bytes_sent.push_back(counters.bytes_sent.get());
  }
  return total;
}

}  // namespace ferrule::detail
