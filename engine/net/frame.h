// All that crosses a connection is frames: a fixed header, then `length` bytes of payload.
#pragma once

#include <ferrule/result.h>

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

namespace ferrule {

static_assert(std::endian::native == std::endian::little, "headers and slices are sent as stored");

inline constexpr std::uint16_t wire_magic = 0xE7FE;
inline constexpr std::uint8_t wire_version = 5;

/// The first byte of a TLS alert.
inline constexpr std::byte tls_alert{21};

/// docs/protocol.md says what each kind keeps in the header's fields.
enum class FrameKind : std::uint8_t {
  master_hello,
  message,
  peer_hello,
  ping,
  pong,
  slice,
  credit,
  extent,
  vote,
  announce,
  offer,
  receipt,
  settled,
  relay,
  envelope,
  delivered,
  probe,
  probe_echo,
  check_hello,
  loans,
  new_epoch,
  trial_hello,
  relay_hello,
  follower_hello,
  wish,
  manifest,
  chunk,
  patch,
  lack,
};

struct FrameHeader {
  std::uint16_t magic = wire_magic;
  std::uint8_t version = wire_version;
  FrameKind kind = FrameKind::ping;
  std::uint32_t length : 27 = 0;
  /// How many epochs its link had outlived when it was sent, modulo 8.
  std::uint32_t generation : 3 = 0;
  /// The receiver reads the payload from the sender's own memory. To `Stream::send`, it says that
  /// the frame is part of so many bytes that lending them pays.
  std::uint32_t lent : 1 = 0;
  /// The sender's memory stays pinned until this frame is acknowledged.
  std::uint32_t acknowledge_now : 1 = 0;
  std::uint64_t call = 0;
  std::uint64_t digest = 0;
  std::uint32_t wave = 0;
  std::uint32_t tag = 0;
};

static_assert(sizeof(FrameHeader) == 32);

inline std::span<const std::byte> bytes_of(const FrameHeader& header) {
  return std::as_bytes(std::span(&header, 1));
}

/// Checks as much of a header as has arrived, so that another server is known by its first bytes.
Result<void> check_header_start(std::span<const std::byte> bytes);

}  // namespace ferrule
