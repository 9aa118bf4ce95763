// So many messages and loans at once that a search through them for each would take many minutes.
// The tests measure no time, and fail by the limit that CTest sets.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "collectives/runtime/mailbox.h"

namespace ferrule {
namespace {

#ifdef FERRULE_SANITIZED
constexpr std::uint32_t many = 4000;
#else
constexpr std::uint32_t many = 200'000;
#endif

/// The mailbox of rank 0 in the largest group, with the frames of the other ranks made up.
class ManyMessages : public testing::Test, public MailboxIo {
 protected:
  static constexpr int last_rank = max_peers - 1;

  ManyMessages() {
    Epoch epoch;
    for (PeerId id = 1; id <= max_peers; ++id) epoch.members.push_back({.id = id});
    view_ = View::of(std::make_shared<const Epoch>(std::move(epoch)), 1, nullptr);
    mailbox_.begin_epoch(view_->epoch, 0, {});
  }

  void receive(int rank, std::uint32_t tag, TimePoint deadline = never) {
    const auto& call = calls_.emplace_back(std::make_shared<Transmission>());
    call->view = view_;
    call->data = borrow(&byte_, 1);
    call->peer = rank + 1;
    call->tag = tag;
    call->deadline = deadline;
    mailbox_.submit(call);
  }

  void hear(FrameKind kind, std::uint64_t number, std::uint32_t tag = 0) {
    constexpr std::uint64_t shape = 1 << 8 | static_cast<std::uint64_t>(DataType::uint8);
    ASSERT_TRUE(
        mailbox_.on_frame(last_rank, {.kind = kind, .call = number, .digest = shape, .tag = tag}));
  }

  /// Ends the transfers, the newest first, and checks that all receives have had one.
  void finish() {
    ASSERT_EQ(keys_.size(), calls_.size());
    for (; !keys_.empty(); keys_.pop_back()) mailbox_.on_done(keys_.back());
    for (std::uint32_t number = 0; number < many; ++number) hear(FrameKind::settled, number);
    for (const auto& call : calls_) ASSERT_EQ(call->report.source, last_rank);
    EXPECT_FALSE(mailbox_.busy());
  }

  void send(int, const FrameHeader&) override {}
  void start_transfer(Job job) override { keys_.push_back(job.key); }
  void release_transfer(std::uint64_t) override {}

  Mailbox mailbox_{*this};
  std::shared_ptr<const View> view_;
  std::vector<std::shared_ptr<Transmission>> calls_;
  std::vector<std::uint64_t> keys_;
  std::uint8_t byte_ = 0;
};

TEST_F(ManyMessages, OffersFindTheirReceives) {
  for (std::uint32_t tag = 0; tag < many; ++tag) receive(tag % 2 == 0 ? last_rank : -1, tag);
  for (std::uint32_t number = 0; number < many; ++number) {
    hear(FrameKind::offer, number, many - 1 - number);
  }
  finish();
}

TEST_F(ManyMessages, ReceivesFindTheirOffersAndTheRestAreWithdrawn) {
  for (std::uint32_t number = 0; number < many; ++number) hear(FrameKind::offer, number, number);
  for (std::uint32_t tag = many - 1; tag >= many / 2; --tag) {
    receive(tag % 2 == 0 ? last_rank : -1, tag);
  }
  finish();
}

TEST_F(ManyMessages, AnImpasseEndsThoseOfItsPairAndLeavesNothingToWaitFor) {
  for (std::uint32_t tag = 0; tag < 100; ++tag) receive(last_rank, tag);
  hear(FrameKind::offer, 1);
  mailbox_.on_done(keys_.at(0));
  // Two more are moving with one tag, so the first of them is overtaken.
  receive(last_rank, 1);
  hear(FrameKind::offer, 2, 1);
  hear(FrameKind::offer, 3, 1);
  ASSERT_EQ(keys_.size(), 3U);
  Epoch next = *view_->epoch;
  next.impasse = {max_peers, 1, "they cannot connect"};
  mailbox_.begin_epoch(std::make_shared<const Epoch>(std::move(next)), 0, {});
  EXPECT_TRUE(calls_.front()->outcome);
  EXPECT_EQ(calls_.back()->outcome.error().code, ErrorCode::unreachable);
  EXPECT_FALSE(mailbox_.busy());
}

TEST_F(ManyMessages, ReceivesTimeOutOneByOne) {
  const auto deadline = [](std::uint32_t index) { return TimePoint(Duration(index + 1)); };
  for (std::uint32_t index = 0; index < many; ++index) receive(1, 0, deadline(index));
  for (std::uint32_t index = 0; index < many; ++index) {
    ASSERT_EQ(mailbox_.next_tick(), deadline(index));
    ASSERT_TRUE(mailbox_.expire(deadline(index)));
    ASSERT_FALSE(calls_[index]->outcome);
  }
  EXPECT_FALSE(mailbox_.busy());
}

TEST(ManyLoans, SmallOnesBesideALongOne) {
  const std::vector<std::byte> memory(2 * many);
  const std::span<const std::byte> bytes(memory);
  const Loan long_one = Loan::take(bytes.last(many), Loan::Access::write).value();
  std::vector<Loan> loans(many);
  for (std::size_t index = 0; index < many; ++index) {
    loans[index] = Loan::take(bytes.subspan(index, 1), Loan::Access::write).value();
  }
}

TEST(ManyLoans, OfBuffersThatAreGone) {
  std::vector<Loan> loans(many);
  for (Loan& loan : loans) {
    const auto buffer = Buffer<std::uint8_t>::allocate(8).value();
    loan = Loan::take(bytes_of(borrow(buffer)), Loan::Access::write).value();
  }
}

TEST(ManyLoans, CoverExactlyTheirBytes) {
  const std::array<std::byte, 100> memory{};
  std::mt19937 random(1);
  const auto draw = [&](std::size_t longest) {
    const std::size_t size = 1 + random() % longest;
    return std::span(memory).subspan(random() % (memory.size() - size + 1), size);
  };
  std::array<std::span<const std::byte>, 4> ranges;
  std::array<Loan, 4> loans;
  for (int step = 0; step < 20'000; ++step) {
    const std::size_t slot = random() % loans.size();
    ranges[slot] = draw(40);
    loans[slot] = Loan::take(ranges[slot], Loan::Access::read).value();
    const auto asked = draw(5);
    ASSERT_EQ(Loan::covers(asked), std::ranges::any_of(ranges, [&](const auto& range) {
                return !range.empty() && range.data() < asked.data() + asked.size() &&
                       asked.data() < range.data() + range.size();
              }));
  }
}

}  // namespace
}  // namespace ferrule
