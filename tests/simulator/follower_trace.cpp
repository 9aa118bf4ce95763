#include "tests/simulator/follower_trace.h"

#include <fmt/format.h>

#include <array>

namespace ferrule::simulator {
namespace {

std::string edition_text(const Edition& edition) {
  if (edition.sequence == 0) return "nothing";
  std::string text = fmt::format("revision {} as #{}", edition.revision, edition.sequence);
  for (const Root root : edition.roots) text += fmt::format(" {:04x}", root >> 48);
  return text;
}

}  // namespace

std::string text_of(const Follow& follow) {
  std::string text = "follow with " + edition_text(follow.held);
  for (const SnapshotOffer& offer : follow.offers) {
    text += fmt::format(", offers {} {:04x}", offer.revision, offer.root >> 48);
  }
  return text;
}

std::string text_of(const Bulletin& bulletin) {
  std::string text = fmt::format("bulletin of {}, from", edition_text(bulletin.edition));
  for (const auto* contacts : {&bulletin.neighbours, &bulletin.publishers}) {
    for (const Contact& each : *contacts) text += " " + (each.id != 0 ? each.name : "nobody");
  }
  return text;
}

std::string text_of(const Summons& summons) {
  return fmt::format("summons of {}{}", summons.other.name,
                     summons.ticket != 0 ? " to the relay" : "");
}

std::string text_of(const publishing::Frame& frame) {
  constexpr std::array wants{"nothing", "the manifest", "chunks", "chunks at hand"};
  const std::string what =
      frame.kind == FrameKind::wish
          ? fmt::format("wish in #{} for {}", frame.sequence, wants.at(frame.tag))
      : frame.kind == FrameKind::manifest ? "manifest"
      : frame.kind == FrameKind::lack
          ? "lack"
          : fmt::format("{} {}", frame.kind == FrameKind::patch ? "patch" : "chunk", frame.tag);
  return fmt::format("{} of {:04x} in shard {}", what, frame.root >> 48, frame.shard);
}

}  // namespace ferrule::simulator
