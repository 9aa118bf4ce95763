// The application of a peer, and what collectives/api/communicator_impl.cpp and communicator.cpp do
// for it. What it calls is a function of the call's position, so all members agree without talking.
#pragma once

#include <deque>
#include <memory>

#include "tests/simulator/model_call.h"

namespace ferrule::simulator {

/// The same for all peers of a seed.
struct Program {
  std::uint64_t seed = 0;
  Duration call_timeout{};
  Duration pause{};       ///< The usual time between two rounds of calls.
  bool is_short = false;  ///< No long batches and no long pauses.
  /// Its large all-reduces resume, and some of its broadcasts are small enough to commit early.
  bool resumes = false;
};

class TrainerIo {
 public:
  virtual void submit(const std::shared_ptr<ModelCall>& call) = 0;
  virtual void abort() = 0;

 protected:
  ~TrainerIo() = default;
};

class Trainer {
 public:
  enum class Mistake : std::uint8_t { none, mismatch, refusal, short_timeout };

  Trainer(World& world, Process& process, TrainerIo& io, const Program& program)
      : world_(world), process_(process), io_(io), program_(program) {}

  void join();
  /// A call has finished.
  void wake();
  /// It makes no more calls.
  void stop() { stopped_ = true; }
  [[nodiscard]] bool joined() const { return believed_ != nullptr; }

  Mistake next_mistake = Mistake::none;

 private:
  void resume();
  void sleep(Duration duration);
  void plan_round();
  std::shared_ptr<ModelCall> call(Arguments arguments);
  void conclude(const ModelCall& call);

  World& world_;
  Process& process_;
  TrainerIo& io_;
  Program program_;
  bool stopped_ = false;
  bool sleeping_ = false;
  EpochPtr believed_;
  std::uint64_t position_ = 0;
  std::deque<Arguments> script_;
  std::size_t max_in_flight_ = 1;
  std::deque<std::shared_ptr<ModelCall>> in_flight_;
  std::shared_ptr<ModelCall> awaited_;
};

}  // namespace ferrule::simulator
