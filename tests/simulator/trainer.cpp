#include "tests/simulator/trainer.h"

#include <utility>

namespace ferrule::simulator {
namespace {

using Purpose = Arguments::Purpose;

Arguments draw_arguments(Random& random, const Program& program) {
  using enum Collective;
  Arguments arguments;
  arguments.collective =
      random.one_of({all_reduce, all_reduce, all_reduce, broadcast, reduce, barrier, poll});
  arguments.retry = arguments.collective == poll || random.percent(50);
  arguments.large = arguments.collective == all_reduce && random.percent(50);
  arguments.ring = random.percent(25);
  arguments.restore = arguments.retry || random.percent(80);
  arguments.root = random.next();
  if (!program.resumes) return arguments;
  arguments.small_broadcast = arguments.collective == broadcast && random.percent(50);
  arguments.resume = arguments.collective == all_reduce && random.percent(80);
  if (arguments.resume) arguments.large = arguments.retry = arguments.restore = true;
  return arguments;
}

}  // namespace

void Trainer::join() { awaited_ = call({.purpose = Purpose::welcome}); }

void Trainer::wake() {
  if (!sleeping_ && awaited_ && awaited_->outcome) sleep(world_.random.up_to(world_.latency));
}

void Trainer::sleep(Duration duration) {
  sleeping_ = true;
  world_.after(duration, &process_, [this] {
    sleeping_ = false;
    resume();
  });
}

void Trainer::resume() {
  while (!stopped_ && !sleeping_) {
    if (awaited_) {
      if (!awaited_->outcome) return;
      conclude(*std::exchange(awaited_, nullptr));
    } else if (!script_.empty() && in_flight_.size() < max_in_flight_) {
      const Arguments arguments = script_.front();
      script_.pop_front();
      // The steps of `admit_peers` block, but earlier calls may still be in flight.
      (arguments.purpose == Purpose::user ? in_flight_.emplace_back() : awaited_) = call(arguments);
      if (world_.random.percent(10)) sleep(world_.random.up_to(2 * world_.latency));
    } else if (!in_flight_.empty()) {
      awaited_ = in_flight_.front();
      in_flight_.pop_front();
    } else {
      plan_round();
    }
  }
}

void Trainer::plan_round() {
  Random random(mix(program_.seed, position_));
  const bool long_batch = !program_.is_short && random.percent(1);
  const std::size_t calls = long_batch ? call_window + 1 + random.below(8) : 1 + random.below(3);
  max_in_flight_ = long_batch ? calls : 1 + random.below(4);
  for (std::size_t index = 0; index < calls; ++index)
    script_.push_back(draw_arguments(random, program_));
  if (random.percent(50)) {
    script_.push_back({.collective = Collective::poll, .purpose = Purpose::poll_newcomers});
  }
  const Duration pause = !program_.is_short && random.percent(1) ? 10 * peer_timeout
                                                                 : random.up_to(2 * program_.pause);
  sleep(pause + world_.random.up_to(program_.pause / 8));
}

std::shared_ptr<ModelCall> Trainer::call(Arguments arguments) {
  auto call = std::make_shared<ModelCall>();
  const Mistake mistake =
      arguments.purpose == Purpose::user ? std::exchange(next_mistake, {}) : Mistake::none;
  if (mistake == Mistake::mismatch) arguments = draw_arguments(world_.random, program_);
  call->arguments = arguments;
  ++position_;
  call->believed = believed_;
  call->deviant = mistake == Mistake::mismatch || mistake == Mistake::refusal;
  call->input = call->buffer = world_.random.next();
  call->policy = {arguments.retry ? OnPeerLoss::retry : OnPeerLoss::fail, believed_.get()};
  if (arguments.resume) call->make_resumable();
  if (call->has_root()) call->policy.root = arguments.root % believed_->members.size();
  if (arguments.purpose == Purpose::admit) call->ends_epoch = EpochReport::Cause::admit;
  if (mistake == Mistake::refusal) {
    call->refusal = invalid("its arguments are wrong");
  } else {
    call->policy.keeps_input = arguments.restore;
    const Duration timeout = mistake == Mistake::short_timeout
                                 ? world_.random.up_to(8 * world_.latency)
                                 : program_.call_timeout;
    call->deadline = world_.now() + (joined() ? timeout : longest_wait);
  }
  io_.submit(call);
  return call;
}

void Trainer::conclude(const ModelCall& call) {
  const bool succeeded = call.outcome->has_value();
  if (!joined() && !succeeded) return io_.abort();
  if (!joined()) position_ = call.number + 1;
  if (call.learned && (!believed_ || believed_->roster < call.learned->roster)) {
    believed_ = call.learned;
  }
  if (!succeeded) return;
  const bool someone_waits = call.buffer > 0 && call.buffer <= UINT32_MAX;
  if (call.arguments.purpose == Purpose::poll_newcomers && someone_waits) {
    script_.push_back({.purpose = Purpose::admit});
  } else if (call.arguments.purpose == Purpose::admit) {
    script_.push_back({.purpose = Purpose::welcome});
  }
}

}  // namespace ferrule::simulator
