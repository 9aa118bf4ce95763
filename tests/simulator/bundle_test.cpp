// Faults played to the two ends of a bundle. Whatever a test does, `BundleEnd` checks that each
// frame arrives once and in its order, and that each payload comes back once and only in good time.
#include <gtest/gtest.h>

#include <algorithm>

#include "tests/simulator/bundle_model.h"

namespace ferrule::simulator {
namespace {

/// At this pace the smallest bulk frame takes 4 s, but the stream is heard all the while.
constexpr std::size_t crawling_bytes_per_step = 10;

void for_seeds(std::uint64_t count, const std::function<void(std::uint64_t)>& test) {
  for (std::uint64_t seed = 0; seed < count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    EXPECT_NO_THROW(test(seed));
  }
}

/// Both ends send frames of both kinds for that long.
void talk(BundleModel& model, Duration time) {
  model.advance_until(time, [&] {
    BundleEnd& end = model.ends[model.random.below(2)];
    if (model.random.percent(40)) end.send(model.random.percent(60));
    return false;
  });
}

/// Returns how many frames went on that path meanwhile.
std::size_t talk_and_count(BundleModel& model, Duration time, Path path) {
  const std::size_t before = model.state_of(path).frames;
  talk(model, time);
  return model.state_of(path).frames - before;
}

void expect_all_to_arrive(BundleModel& model, Duration limit) {
  EXPECT_TRUE(model.advance_until(limit, [&] { return model.done(); })) << "a frame is stuck";
  for (const BundleEnd& end : model.ends) {
    if (end.failure) ADD_FAILURE() << end.failure->message;
  }
}

bool both_close(BundleModel& model, Duration limit) {
  return model.advance_until(limit, [&] { return model.ends[0].closed && model.ends[1].closed; });
}

/// Does one random harm. It leaves a sound wire or a way to dial one, since a bundle that hears
/// nothing at all waits for its link to give up.
void harm(BundleModel& model) {
  Random& random = model.random;
  const std::vector<Wire*> wires = model.open_wires();
  if (wires.empty()) return;
  Wire& victim = *wires[random.percent(30) ? 0 : random.below(wires.size())];
  const auto has_sound_wire = [&](auto counts) {
    return std::ranges::any_of(wires, [&](const Wire* wire) {
      return counts(*wire) && !wire->stalled && !model.state_of(wire->path).cut &&
             wire->bytes_per_step > crawling_bytes_per_step;
    });
  };
  if (!has_sound_wire([&](const Wire& wire) { return &wire != &victim; })) return;
  const int rank = random.percent(50);
  switch (random.below(7)) {
    case 0:
      return model.reset(victim, rank, random.one_of({ErrorCode::protocol, ErrorCode::closed}));
    case 1:
      victim.stalled = random.percent(30);
      return model.reset(victim, rank);
    case 2:
      victim.stalled = true;
      return;
    case 3:
      victim.bytes_per_step = crawling_bytes_per_step;
      return;
    case 4:
      if (has_sound_wire([&](const Wire& wire) { return wire.path != victim.path; })) {
        model.state_of(victim.path).cut = true;
      }
      return;
    case 5:
      for (Wire* wire : wires) {
        if (wire->path == victim.path) model.reset(*wire, 0);
      }
      return;
    default:
      model.state_of(Path::primary).cut = model.state_of(Path::backup).cut = false;
  }
}

/// Traffic under random faults, with a handler that sends from its callbacks.
void storm(BundleModel& model, int faults) {
  for (int fault = 0; fault < faults; ++fault) {
    talk(model, model.random.up_to(500ms));
    if (model.random.percent(20)) model.advance(model.random.up_to(1s));
    harm(model);
  }
  model.state_of(Path::primary).cut = model.state_of(Path::backup).cut = false;
}

std::uint64_t survive_storm(std::uint64_t seed) {
  Random shape(~seed);
  BundleModel model(seed,
                    {.streams = shape.one_of<std::size_t>({0, 0, 1, 3}),
                     .affordable_streams = 8,
                     .has_backup = shape.percent(75)},
                    shape.one_of<Duration>({200us, 10ms, 40ms}));
  for (BundleEnd& end : model.ends) {
    end.in_callback = [&] {
      if (model.random.percent(10)) end.send(model.random.percent(50));
    };
  }
  storm(model, 25);
  // A crawling stream is kept if the others deliver too little to show it up.
  for (Wire* wire : model.open_wires()) wire->bytes_per_step = 20'000;
  expect_all_to_arrive(model, 30s);
  model.advance(5s);
  for (const BundleEnd& end : model.ends) {
    EXPECT_EQ(end.tick_at, never) << "an idle bundle still ticks";
  }
  return model.trace;
}

TEST(Bundle, EveryFrameSurvivesRandomFaults) { for_seeds(200, survive_storm); }

TEST(Bundle, ASeedAlwaysPlaysOutAlike) {
  for_seeds(5, [](std::uint64_t seed) { EXPECT_EQ(survive_storm(seed), survive_storm(seed)); });
}

TEST(Bundle, TheHandlerMayCloseInAnyCallback) {
  for_seeds(100, [](std::uint64_t seed) {
    BundleModel model(seed, {.has_backup = true});
    BundleEnd& end = model.ends[seed % 2];
    std::size_t callbacks_left = 1 + model.random.below(100);
    end.in_callback = [&] {
      if (--callbacks_left == 0) end.close();
    };
    storm(model, 6);
    talk(model, 5s);
    EXPECT_TRUE(end.closed && !end.failure);
  });
}

TEST(Bundle, AnOrderlyCloseEndsTheOtherEndAtOnce) {
  for_seeds(5, [](std::uint64_t seed) {
    BundleModel model(seed, {.has_backup = true});
    talk(model, 1s);
    model.ends[seed % 2].close();
    EXPECT_TRUE(both_close(model, 100ms));
  });
}

TEST(Bundle, FailsOverAndReturnsAfterProbation) {
  for_seeds(20, [](std::uint64_t seed) {
    BundleModel model(seed, {.has_backup = true});
    EXPECT_EQ(talk_and_count(model, 1s, Path::backup), 0U);
    model.state_of(Path::primary).cut = true;
    EXPECT_EQ(talk_and_count(model, 700ms, Path::backup), 0U) << "it left too soon";
    EXPECT_GT(talk_and_count(model, 500ms, Path::backup), 0U);
    expect_all_to_arrive(model, 2s);

    model.state_of(Path::primary).cut = false;
    EXPECT_EQ(talk_and_count(model, 1900ms, Path::primary), 0U) << "it came back too soon";
    EXPECT_GT(talk_and_count(model, 600ms, Path::primary), 0U);
    EXPECT_EQ(talk_and_count(model, 1s, Path::backup), 0U);
    expect_all_to_arrive(model, 1s);
    for (const BundleEnd& end : model.ends) {
      EXPECT_EQ(end.counters.failovers.get(), 1U);
      EXPECT_GT(end.counters.resent_frames.get(), 0U);
    }
  });
}

TEST(Bundle, DialsTheStreamsThatEitherEndWants) {
  for_seeds(2, [](std::uint64_t seed) {
    BundleModel model(seed, {}, 30ms);
    model.ends[seed].send(false);
    model.advance(1s);
    EXPECT_EQ(model.open_wires().size(), 2U);
    model.ends[seed].send(true);
    model.advance(1s);
    EXPECT_EQ(model.open_wires().size(), 6U);
  });
}

TEST(Bundle, ACrawlingStreamIsReplaced) {
  for_seeds(10, [](std::uint64_t seed) {
    BundleModel model(seed, {.streams = 4});
    talk(model, 1s);
    model.open_wires().back()->bytes_per_step = crawling_bytes_per_step;
    for (int frame = 0; frame < 50; ++frame) model.ends[seed % 2].send(true);
    expect_all_to_arrive(model, 2s);
  });
}

// Some of the frames that it gives up are waiting, some half written, and some lost afterwards.
TEST(Bundle, LetsGoOfItsPayloadsAndKeepsItsStreams) {
  for_seeds(40, [](std::uint64_t seed) {
    BundleModel model(seed, {.streams = 4});
    talk(model, 1s);
    for (int epoch = 0; epoch < 3; ++epoch) {
      for (int frame = 0; frame < 40; ++frame) model.ends[frame % 2].send(true);
      model.advance(model.random.up_to(60ms));
      for (BundleEnd& end : model.ends) ASSERT_TRUE(end.let_go());
      EXPECT_EQ(model.open_wires().size(), 4U);
      if (seed % 2 == 0) model.reset(*model.open_wires().back(), epoch % 2);
      talk(model, 1s);
      expect_all_to_arrive(model, 2s);
    }
  });
}

TEST(Bundle, GivesUpWithoutAStream) {
  for_seeds(10, [](std::uint64_t seed) {
    BundleModel model(seed, {.has_backup = true});
    talk(model, 1s);
    model.state_of(Path::primary).cut = model.state_of(Path::backup).cut = true;
    for (Wire* wire : model.open_wires()) {
      for (const int rank : {0, 1}) model.reset(*wire, rank);
    }
    model.advance(1900ms);
    EXPECT_FALSE(model.ends[0].closed || model.ends[1].closed);
    EXPECT_TRUE(both_close(model, 400ms));
  });
}

TEST(Bundle, GivesUpOnAFrameThatNeverArrives) {
  for_seeds(20, [](std::uint64_t seed) {
    BundleModel model(seed, {.has_backup = seed % 8 < 4});
    model.corrupts = [](const Envelope& sent) { return sent.content != Envelope::Content::none; };
    BundleEnd& sender = model.ends[seed % 2];
    sender.send(seed % 4 < 2);
    ASSERT_TRUE(both_close(model, 10s));
    EXPECT_EQ(sender.failure.value_or(Error{}).message,
              "a frame was sent 16 times in vain: the wire broke");
    EXPECT_GE(model.ends[1 - seed % 2].counters.corrupt_frames.get(), 16U);
  });
}

TEST(Bundle, TheSetbacksOfDifferentFramesDoNotAddUp) {
  BundleModel model(0, {});
  for (int frame = 0; frame < 2 * Retransmitter::max_setbacks; ++frame) {
    model.ends[0].send(false);
    model.ends[0].settle();
    model.reset(*model.open_wires().at(0), 0);
    model.advance(500ms);
  }
  expect_all_to_arrive(model, 1s);
}

// The peer may only be frozen. The link gives up in the end, because it is told of no arrival.
TEST(Bundle, LeavesTotalSilenceToTheLink) {
  for_seeds(5, [](std::uint64_t seed) {
    BundleModel model(seed, {.has_backup = true});
    talk(model, 1s);
    model.state_of(Path::primary).cut = model.state_of(Path::backup).cut = true;
    talk(model, 200ms);
    const std::uint64_t heard = model.ends[0].ticks_heard;
    EXPECT_GT(heard, 0U);
    model.advance(10s);
    EXPECT_EQ(model.ends[0].ticks_heard, heard);
    model.state_of(Path::primary).cut = model.state_of(Path::backup).cut = false;
    expect_all_to_arrive(model, 1s);
    EXPECT_EQ(model.ends[0].counters.resent_frames.get(), 0U);
  });
}

}  // namespace
}  // namespace ferrule::simulator
