// Peers that disagree, and calls that are wrong in themselves.
#include "tests/support/cluster.h"
#include "tests/support/trial.h"

namespace ferrule::test {
namespace {

TEST(Mismatch, IsNamedOnEveryPeerAndTheGroupGoesOn) {
  for (const Transport transport : {Transport::tcp, Transport::automatic}) {
    Cluster cluster;
    cluster.options.transport = transport;
    cluster.spawn_group(3, [](Communicator& comm) {
      const bool odd = comm.rank() == 2;
      for (const std::size_t count : {1024, 1'500'000}) {
        const std::vector<float> original(count, static_cast<float>(comm.rank() + 1));
        std::vector<float> data = original;
        const BorrowMut all = borrow_mut(data);
        const auto expect_named = [&](Pending pending, std::string_view one,
                                      std::string_view others) {
          EXPECT_TRUE(fails(std::move(pending).wait(), ErrorCode::mismatch,
                            {"rank 2 (peer-2)", one, others}));
          EXPECT_TRUE(data == original);
        };
        expect_named(
            comm.all_reduce({data.data(), count, odd ? DataType::int32 : all.type}, Op::sum),
            "x int32", "x float32");
        expect_named(comm.all_reduce(borrow_mut(data.data(), odd ? 7 : count), Op::sum), "with 7 x",
                     std::to_string(count));
        expect_named(comm.all_reduce(all, odd ? Op::max : Op::sum), "max", "sum");
        expect_named(comm.all_reduce(all, Op::sum, odd ? retry : CallOptions{}), "retry", "sum");
        expect_named(comm.broadcast(all, odd ? 2 : 0), "root 2", "root 0");
        // Here each waits for the other, and neither has anything to send.
        expect_named(comm.broadcast(all, odd ? 0 : 2), "root 2", "root 0");
        expect_named(odd ? comm.barrier() : comm.all_reduce(all, Op::sum), "barrier", "all_reduce");
        expect_working(comm);
      }
    });
  }
}

TEST(Mismatch, AdmitAgainstAllReduceNamesBoth) {
  Cluster cluster;
  cluster.spawn_group(2, [](Communicator& comm) {
    std::uint32_t words[2] = {};
    const std::initializer_list<std::string_view> both{"called admit_peers", "called all_reduce"};
    EXPECT_TRUE(comm.rank() == 0 ? fails(comm.admit_peers(), ErrorCode::mismatch, both)
                                 : fails(comm.all_reduce(borrow_mut(words), Op::max, retry).wait(),
                                         ErrorCode::mismatch, both));
    expect_working(comm);
  });
}

TEST(Mismatch, DifferentAlgorithmsAreNamed) {
  Cluster cluster;
  cluster.adjust = [](int index, JoinOptions& options) {
    options.algorithm = index == 0 ? Algorithm::ring : Algorithm::tree;
  };
  cluster.spawn_group(2, [](Communicator& comm) {
    Trial trial({.count = 100}, comm);
    EXPECT_TRUE(fails(trial.submit(comm).wait(), ErrorCode::mismatch,
                      {"algorithm ring", "algorithm tree"}));
  });
}

TEST(Mismatch, UnevenCountsThatDoNotMeet) {
  Cluster cluster;
  cluster.spawn_group(3, [](Communicator& comm) {
    for (const std::size_t wrong : {0, 11, 1'000'000}) {
      std::vector<std::size_t> sent{10, 10, 10};
      const std::vector<std::size_t> received = sent;
      if (comm.rank() == 0) sent[2] = wrong;
      const std::vector<int> input(20 + sent[2]);
      std::vector<int> output(30);
      EXPECT_TRUE(fails(
          comm.all_to_all(borrow(input), sent, borrow_mut(output), received).wait(),
          ErrorCode::mismatch,
          {"rank 0 (peer-0) sent rank 2 (peer-2) " + std::to_string(wrong), "10 were expected"}));
    }
    const std::vector<std::size_t> counts{comm.rank() == 1 ? 2U : 1U, 1,
                                          comm.rank() == 1 ? 1U : 2U};
    std::vector<int> all(4);
    const std::vector<int> own(counts[comm.rank()]);
    EXPECT_TRUE(fails(comm.all_gather(borrow(own), borrow_mut(all), counts).wait(),
                      ErrorCode::mismatch, {"[2, 1, 1]", "[1, 1, 2]"}));
    expect_working(comm);
  });
}

TEST(BadInput, IsRefusedBeforeAnythingIsWrittenAndTheOthersAreTold) {
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    std::vector<int> memory(100, 7);
    std::vector<float> floats(10);
    const auto in = [&](std::size_t at, std::size_t count) { return borrow(&memory[at], count); };
    const auto out = [&](std::size_t at, std::size_t count) {
      return borrow_mut(&memory[at], count);
    };
    const std::size_t one[] = {4};
    const std::size_t two[] = {4, 5};
    const std::size_t wrapping[] = {11, SIZE_MAX};
    const std::pair<std::function<Pending()>, std::string_view> calls[] = {
        {[&] { return comm.all_reduce(in(0, 10), out(50, 9), Op::sum); },
         "10 elements and the output 9"},
        {[&] { return comm.all_reduce(in(0, 10), out(5, 10), Op::sum); }, "overlap"},
        {[&] { return comm.all_reduce(in(0, 10), borrow_mut(floats), Op::sum); },
         "int32 and the output float32"},
        {[&] {
           return comm.all_reduce(BorrowMut{nullptr, 4}, Op::sum);
         },
         "null"},
        {[&] { return comm.all_reduce(out(0, SIZE_MAX), Op::sum); }, "32 TiB"},
        {[&] { return comm.all_reduce(out(0, 4), Op::premul_sum, {.scale = 0.5}); },
         "whole number"},
        {[&] { return comm.all_reduce(out(0, 4), static_cast<Op>(99)); }, "op 99"},
        {[&] { return comm.barrier({.timeout = 0s}); }, "not positive"},
        {[&] { return comm.broadcast(out(0, 4), 2); }, "the root is 2"},
        {[&] { return comm.gather(in(0, 4), out(50, 8), -1); }, "the root is -1"},
        {[&] { return comm.scatter(in(0, 9), out(50, 4), 0); }, "needs 8"},
        {[&] { return comm.all_gather(in(4, 4), out(0, 8)); }, "overlap"},
        {[&] { return comm.all_gather(in(0, 4), out(50, 4), one); }, "1 counts"},
        {[&] { return comm.all_gather(in(0, 5), out(50, 9), two); }, "count is 4"},
        {[&] { return comm.reduce_scatter(in(0, 10), out(50, 4), two, Op::sum); }, "add up to 9"},
        {[&] { return comm.reduce_scatter(in(0, 10), out(50, 11), wrapping, Op::sum); },
         "add up to"},
        {[&] { return comm.all_to_all(in(0, 9), out(50, 9)); }, "do not divide"},
        {[&] { return comm.all_to_all(in(0, 9), two, out(0, 9), two); }, "overlap"},
        {[&] { return comm.scan(in(0, 4), out(50, 4), Op::avg); }, "no avg"},
    };
    int refused = 0;
    for (const auto& [call, words] : calls) {
      if (comm.rank() == 0) {
        EXPECT_TRUE(fails(call().wait(), ErrorCode::invalid_argument, {words}));
        ++cluster.flags[0];
      } else {
        // The refusal came without this peer's help.
        cluster.await_flag(0, ++refused);
        EXPECT_TRUE(fails(comm.all_reduce(out(0, 10), Op::sum).wait(), ErrorCode::mismatch,
                          {"peer-0", words}));
      }
      EXPECT_EQ(std::count(memory.begin(), memory.end(), 7), 100);
    }
    expect_working(comm);
  });
}

TEST(Mismatch, ARefusalKeepsItsPlaceAndSaysWhy) {
  Cluster cluster;
  cluster.spawn_group(2, [&](Communicator& comm) {
    const bool refuses = comm.rank() == 1;
    EXPECT_TRUE(fails((refuses ? comm.refuse("no data") : comm.barrier()).wait(),
                      refuses ? ErrorCode::invalid_argument : ErrorCode::mismatch, {"no data"}));
    expect_working(comm);
  });
}

}  // namespace
}  // namespace ferrule::test
