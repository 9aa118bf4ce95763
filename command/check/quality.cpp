#include "command/check/quality.h"

#include <algorithm>

#include "command/check/rate.h"
#include "command/check/report.h"
#include "engine/base/diagnostics.h"
#include "engine/base/memory.h"
#include "engine/stream/path_meter.h"

namespace ferrule::checkup {
namespace {

constexpr std::uint32_t slowing_loss_permille = 10;
/// TCP then often waits for a timeout, and several in a row outlast `peer_timeout`.
constexpr std::uint32_t stalling_loss_permille = 100;
constexpr std::uint64_t slow_bytes_per_second = 100'000'000 / 8;
constexpr Duration distant_round_trip = std::chrono::milliseconds(20);
/// Linux's default for sending, on which a link's first number of streams counts.
constexpr std::uint64_t usual_buffer_bytes = 4 * mib;
/// For the listeners, the reactor and the application's own files.
constexpr std::uint64_t other_descriptors = 64;
/// IPv6 requires it, and nearly every tunnel carries it.
constexpr std::uint32_t safe_mtu = 1280;

/// One direction of one path. A null host is the master.
struct Leg {
  const Host* from;
  const Host* to;
  Path path;
  Crossing crossing;

  [[nodiscard]] std::string name(std::string_view detail) const {
    return fmt::format("{} -> {}{} ({})", from ? from->label : "the master",
                       to ? to->label : "the master", path == Path::backup ? " on the backup" : "",
                       detail);
  }
};

std::vector<Leg> legs_of(const Picture& picture) {
  std::vector<Leg> legs;
  for (const Host& from : picture.hosts) {
    const PathReport master = from.dial_to(0);
    legs.push_back({&from, nullptr, Path::primary, master.out});
    legs.push_back({nullptr, &from, Path::primary, master.back});
    for (const Host& to : picture.hosts) {
      for (const Path path : {Path::primary, Path::backup}) {
        if (!from.can_dial(to, path) && !to.can_dial(from, path)) continue;
        legs.push_back({&from, &to, path, crossing_between(from, to, path)});
      }
    }
  }
  return legs;
}

/// A host with a lower MTU sends smaller packets, and asks for smaller ones. So either end can mend
/// a path, and this picks the one that mends the most.
void judge_black_holes(std::span<const Leg> legs, Findings& findings) {
  std::map<const Host*, int> holes;
  std::uint32_t mtu = UINT32_MAX;
  for (const Leg& leg : legs) {
    if (!leg.crossing.is_black_hole) continue;
    ++holes[leg.from], ++holes[leg.to];
    if (leg.crossing.largest_packet != 0) mtu = std::min(mtu, leg.crossing.largest_packet);
  }
  for (const Leg& leg : legs) {
    if (!leg.crossing.is_black_hole) continue;
    const auto suits = [&](const Host* host) {
      return std::tuple(host != nullptr, host && !host->self.device.empty(), holes[host],
                        host ? host->label : "");
    };
    const Host* host = suits(leg.from) > suits(leg.to) ? leg.from : leg.to;
    if (host == nullptr) continue;
    std::string device = host->self.device.empty() ? "INTERFACE" : host->self.device;
    if (leg.path == Path::backup) {
      device = fmt::format("$(ip -o address show to {} | cut -d' ' -f2)",
                           ip_of(host->self.backup_address));
    }
    const std::uint32_t passing = leg.crossing.largest_packet;
    findings.add(
        leg.name(passing == 0 ? "small packets pass" : fmt::format("up to {} bytes pass", passing)),
        problem("an MTU black hole: packets of full size vanish, so connections open and "
                "then hang",
                fmt::format("on {}, `ip link set dev {} mtu {}`", host->label, device,
                            mtu == UINT32_MAX ? safe_mtu : mtu)),
        passing == 0 ? 0 : 1);
  }
}

void judge_loss(const Leg& leg, Findings& findings) {
  const std::uint32_t lost = leg.crossing.lost_permille;
  if (lost < slowing_loss_permille) return;
  const std::string fix =
      "find the hop that loses them with `mtr --tcp ADDRESS`. Until it is repaired, "
      "`sysctl -w net.ipv4.tcp_congestion_control=bbr` on the sender keeps more of the rate";
  findings.add(leg.name(loss_text(lost)),
               lost < stalling_loss_permille
                   ? warning("the path loses packets, which slows TCP down", fix)
                   : problem("the path loses so many packets that calls will stall", fix),
               lost);
}

/// Whether a buffer held the rate down. TCP fills about half of one with data, and its rate then
/// swings below that.
bool judge_buffers(const Leg& leg, Duration round_trip, Findings& findings) {
  const double on_the_way =
      static_cast<double>(leg.crossing.bytes_per_second) * to_seconds(round_trip);
  const double of_a_stream = on_the_way / static_cast<double>(streams_of_rate_test(round_trip));
  bool is_held_down = false;
  const auto judge = [&](const Host& host, std::uint64_t bytes, std::string_view setting,
                         std::string_view first_values) {
    // A buffer is freed a whole segment at a time, which costs a tiny one much of its room.
    const std::uint64_t room = bytes - std::min<std::uint64_t>(bytes / 2, 64 * kib);
    if (bytes == 0 || 4 * of_a_stream < static_cast<double>(room)) return;
    is_held_down = true;
    const std::string fix = fmt::format("on that host, `sysctl -w net.ipv4.{}='{} {}'`", setting,
                                        first_values, 4 * std::max(bytes, usual_buffer_bytes));
    const std::string text = fmt::format(
        "its TCP buffers held the rate down: {} allows a stream {} KiB", setting, bytes / kib);
    const std::string caveat = ". The path may be faster, and a long link adds streams to fill it";
    findings.add(fmt::format("{} in {}", host.label,
                             leg.name(fmt::format("{:.0f} KiB on the way", on_the_way / kib))),
                 bytes < usual_buffer_bytes ? warning(text, fix) : note(text + caveat, fix));
  };
  judge(*leg.from, leg.from->self.send_buffer_bytes, "tcp_wmem", "4096 16384");
  judge(*leg.to, leg.to->self.receive_buffer_bytes, "tcp_rmem", "4096 131072");
  return is_held_down;
}

void judge_speed(const Leg& leg, Findings& findings) {
  const Duration round_trip = round_trip_between(*leg.from, *leg.to);
  if (round_trip >= distant_round_trip && leg.from < leg.to) {
    findings.add(
        fmt::format("{} <-> {} ({})", leg.from->label, leg.to->label, time_text(round_trip)),
        note("a long link: every call waits for it. Ferrule finds the sites by itself",
             "make few and large calls, as `ferrule.torch.DiLoCo` does"),
        to_seconds(round_trip));
  }
  // Heavy loss explains a low rate by itself.
  if (leg.crossing.lost_permille >= stalling_loss_permille) return;
  const std::uint64_t rate = leg.crossing.bytes_per_second;
  if (rate == 0 || judge_buffers(leg, round_trip, findings) || rate >= slow_bytes_per_second)
    return;
  std::string fix = "send less, with `quantize=\"int8\"` or with `ferrule.torch.DiLoCo`";
  if (round_trip < near_round_trip) {
    fix +=
        ". Its round trip is too short to tell sites apart, so give the hosts at each end a "
        "`site` label";
  }
  findings.add(
      leg.name(rate_text(rate)),
      warning("a slow link: a call goes at the pace of the slowest one that it crosses", fix),
      -static_cast<double>(rate));
}

/// A peer's links keep to half of its descriptors, shared equally among all members.
void judge_descriptors(const Host& host, const Picture& picture, Findings& findings) {
  Duration longest{};
  for (const Host& other : picture.hosts)
    longest = std::max(longest, round_trip_between(host, other));
  const std::uint64_t wanted =
      other_descriptors + 2 * host.expected_hosts * PathMeter(longest).streams();
  if (host.self.descriptors >= wanted) return;
  findings.add(fmt::format("{} (has {}, needs {})", host.label, host.self.descriptors, wanted),
               warning("a peer has too few descriptors for the streams of its links",
                       "`ulimit -n 65536` before the peer starts; with Docker "
                       "`--ulimit nofile=65536`, and with systemd `LimitNOFILE=65536`"));
}

}  // namespace

void judge_quality(const Picture& picture, Findings& findings) {
  const std::vector<Leg> legs = legs_of(picture);
  judge_black_holes(legs, findings);
  for (const Leg& leg : legs) {
    judge_loss(leg, findings);
    if (leg.from && leg.to && leg.path == Path::primary) judge_speed(leg, findings);
  }
  for (const Host& host : picture.hosts) judge_descriptors(host, picture, findings);
}

}  // namespace ferrule::checkup
