// In place of the executor, for one epoch. A result is computed from the words that really arrive,
// in the caller's own buffer, so a wrong commit or a missing restore shows as a wrong number.
#pragma once

#include <map>

#include "tests/simulator/links.h"
#include "tests/simulator/model_call.h"

namespace ferrule::simulator {

class DataPlane {
 public:
  struct Callbacks {
    std::function<void(std::uint64_t call)> on_done;      ///< May be called from `start`.
    std::function<void(std::uint64_t call)> on_mismatch;  ///< Likewise.
  };

  struct Step {
    /// `settle` makes the value so far a final one, in a call that resumes.
    enum class Kind : std::uint8_t { send, combine, replace, settle } kind;
    int rank = 0;
  };

  DataPlane(World& world, Links& links, Callbacks callbacks)
      : world_(world), links_(links), callbacks_(std::move(callbacks)) {}

  void start(ModelCall& call, const Epoch& epoch, int rank);
  /// As `LedgerIo::halt`.
  std::vector<Range> halt(std::uint64_t call);
  void on_slice(int rank, const FrameHeader& header, std::uint64_t payload);
  ModelCall& call(std::uint64_t number) { return *executions_.at(number).call; }
  void release(std::uint64_t call) { executions_.erase(call); }
  /// Restores the inputs of the calls from `first_failed` on, and forgets everything.
  void roll_back(std::uint64_t first_failed);

 private:
  struct Slice {
    int rank;
    std::uint64_t digest;
    std::uint64_t payload;
    std::uint32_t word;
  };

  /// The steps for one word.
  struct Strand {
    std::vector<Step> steps;
    std::size_t next = 0;
    std::uint64_t scratch = 0;  ///< A call that resumes works here, and not in its buffer.
  };

  struct Execution {
    ModelCall* call = nullptr;  ///< Null while slices wait for a call that has not started.
    std::uint64_t undo = 0;
    std::vector<Strand> strands;
    std::vector<Slice> arrived;
    std::vector<Range> finished;
    bool halted = false;
  };

  void advance(Execution& execution);
  /// True once all its steps are done.
  bool advance(Execution& execution, std::uint32_t word);

  World& world_;
  Links& links_;
  Callbacks callbacks_;
  std::map<std::uint64_t, Execution> executions_;
};

}  // namespace ferrule::simulator
