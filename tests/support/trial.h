// One collective on seeded uint32 data, with a plain reference for what it must give.
#pragma once

#include <ferrule/ferrule.h>
#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "collectives/calls/request.h"

namespace ferrule::test {

inline constexpr std::array all_collectives{
    Collective::all_reduce, Collective::barrier,       Collective::broadcast,
    Collective::reduce,     Collective::all_gather,    Collective::reduce_scatter,
    Collective::gather,     Collective::scatter,       Collective::all_to_all,
    Collective::scan,       Collective::exclusive_scan};

/// The same on every rank.
struct Spec {
  Collective collective = Collective::all_reduce;
  std::size_t count = 1;  ///< Of one part; the most, where uneven.
  bool in_place = true;
  bool uneven = false;  ///< Ignored by the collectives that have no such form.
  int root = 0;
  std::uint32_t seed = 1;
};

class Trial {
 public:
  Trial(Spec spec, int rank, int peers);
  Trial(const Spec& spec, const Communicator& comm) : Trial(spec, comm.rank(), comm.size()) {}

  /// Both buffers, with a guard before, between and after.
  [[nodiscard]] std::vector<std::uint32_t>& memory() { return memory_; }
  /// Calls then borrow that copy of `memory`, as device memory.
  void lend_from_device(std::uint32_t* copy) { device_copy_ = copy; }

  [[nodiscard]] Request request();
  Pending submit(Communicator& comm, const CallOptions& options = {});

  /// The output is right, and nothing else was written. `lost` is a rank whose input is left out.
  [[nodiscard]] testing::AssertionResult has_result(int lost = -1) const;
  [[nodiscard]] testing::AssertionResult has_input() const;

 private:
  [[nodiscard]] std::uint32_t value(int rank, std::size_t index) const;
  /// The part that `from` has for `to`; only in all-to-all does it depend on both.
  [[nodiscard]] std::size_t part(int from, int to) const;
  [[nodiscard]] std::size_t offset_of_part(int from, int to) const;
  [[nodiscard]] std::vector<std::uint32_t> expected(int lost) const;
  [[nodiscard]] testing::AssertionResult compare(const std::vector<std::uint32_t>& right,
                                                 std::size_t first, std::size_t count) const;

  Spec spec_;
  int rank_;
  int peers_;
  std::vector<std::uint32_t> memory_;
  std::uint32_t* device_copy_ = nullptr;
  std::vector<std::uint32_t> original_;
  std::size_t input_at_ = 0, input_count_ = 0;
  std::size_t output_at_ = 0, output_count_ = 0;
};

}  // namespace ferrule::test
