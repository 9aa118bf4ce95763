#include "collectives/telemetry/flow_log.h"
#include "master/status/status.h"
#include "tests/support/middlebox.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

bool has_sample_in(const Communicator& comm, FlowState state, std::string_view toward = {}) {
  for (const Flow& flow : comm.flows()) {
    for (const FlowSample& sample : flow.samples) {
      if (sample.state == state && (toward.empty() || flow.peer.name == toward)) return true;
    }
  }
  return false;
}

TEST(Flows, CountWhatWasSentAndOutlastTheirEpoch) {
  for (const Transport transport : {Transport::tcp, Transport::automatic}) {
    Cluster cluster;
    cluster.options.transport = transport;
    cluster.spawn_group(2, [&](Communicator& comm) {
      const std::string other = "peer-" + std::to_string(1 - comm.rank());
      Trial trial({.count = 1 << 20}, comm);
      trial.submit(comm).wait().value();
      expect_working(comm);
      EXPECT_EQ(comm.flows().size(), 1U);
      comm.barrier().wait().value();
      comm.close();
      const std::vector<Flow> flows = comm.flows();
      ASSERT_EQ(flows.size(), 1U);
      EXPECT_EQ(flows[0].peer.name, other);
      EXPECT_EQ(flows[0].path, transport == Transport::tcp ? Path::primary : Path::shared_memory);
      const FlowSample& last = flows[0].samples.back();
      EXPECT_GE(std::min(last.bytes_sent, last.bytes_received), 4U << 20);
      EXPECT_LT(std::max(last.bytes_sent, last.bytes_received), 6U << 20);
    });
  }
}

TEST(Flows, ALatePeerIsNoSlowLinkAndTheStatusNamesIt) {
  Cluster cluster;
  cluster.options.peer_timeout = 2s;
  cluster.spawn_group(3, [&](Communicator& comm) {
    Trial trial({.count = 1 << 20}, comm);
    if (comm.rank() == 1) {
      eventually([&] {
        const Status status = fetch_status(cluster.options.master).value();
        return status.peers[1].straggler && !status.peers[0].straggler &&
               !status.peers[2].straggler;
      });
      cluster.await_flag(0, 2);
    }
    Pending pending = trial.submit(comm);
    if (comm.rank() != 1) {
      eventually([&] { return has_sample_in(comm, FlowState::late_peer); });
      EXPECT_FALSE(has_sample_in(comm, FlowState::slow_link, "peer-1"));
      ++cluster.flags[0];
    }
    EXPECT_TRUE(succeeds(std::move(pending).wait()));
  });
}

TEST(Flows, CountsDoNotFallWhenTheKernelForgetsAConnection) {
  FlowLog log(0);
  const Gauge before{.bytes_sent = 5000, .retransmissions = 2};
  const Gauge after;
  log.record(1, std::span(&before, 1), true, {});
  const LinkSample sample = log.record(1, std::span(&after, 1), true, {});
  EXPECT_EQ(sample.bytes_sent + sample.retransmissions, 0U);
}

}  // namespace
}  // namespace ferrule::test
