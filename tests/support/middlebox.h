// A middlebox in front of one peer, which advertises the middlebox's address in place of its own.
#pragma once

#include "tests/support/cluster.h"

namespace ferrule::test {

class Middlebox {
 public:
  enum class Fault : std::uint8_t {
    none,
    stall,
    reset,
    stall_one,  ///< Only the connection that carried the last of those bytes.
    flip,  ///< The next byte, counted on one connection; with `for_ever`, in each large read too.
    refuse_first,  ///< Resets the first connection, which fails a dial only if that needs a
                   ///< handshake.
  };

  /// Once `after_bytes` have gone to the peer, the connections fail: those that are open then, or
  /// with `for_ever` all later ones too. `flag` is raised at that moment.
  struct Script {
    Fault fault = Fault::none;
    std::size_t after_bytes = 0;
    bool for_ever = false;
    int flag = 0;
    int bytes_per_second = 0;  ///< A limit toward the peer, for each connection.
    int slow_connection =
        -1;  ///< The one, counted from 0, that has a tenth. `flag` counts its bytes.
    std::string watch_for{};  ///< Raises `flag` when it passes.
    char flipped_bits = 16;
  };

  /// Puts it in front of the peer of that index. Lower ranks dial, so rank 0 gets only knocks.
  Middlebox(Cluster& cluster, int index, Script script);
  /// Puts it between the peer of that index and the master.
  Middlebox(Cluster& cluster, Script script, int index);
  Middlebox(const Middlebox&) = delete;
  Middlebox& operator=(const Middlebox&) = delete;

 private:
  void serve(Flags& flags, const Script& script) const;

  Descriptor listener_;
  Descriptor reservation_;
  Address target_;
};

}  // namespace ferrule::test
