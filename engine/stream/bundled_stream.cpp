#include "engine/stream/bundled_stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <xxhash.h>

#include <array>

namespace ferrule {
namespace {

/// The `tag` of an envelope. It repeats the frame's length, so that a corrupt one shows at once.
struct EnvelopeTag {
  std::uint32_t length : 21;
  std::uint32_t content : 2;
  std::uint32_t busy : 1;
  std::uint32_t streams_wanted : 8;
};

/// What the kernel takes beyond what it can send. The rest waits for whichever stream has room.
constexpr int max_unsent_bytes = 128 * kib;

std::uint64_t checksum_of(FrameHeader envelope, const FrameHeader& header,
                          std::span<const std::byte> payload) {
  envelope.digest = 0;
  const std::array headers{envelope, header};
  return XXH3_64bits_withSeed(headers.data(), sizeof(headers),
                              XXH3_64bits(payload.data(), payload.size()));
}

}  // namespace

BundledStream::BundledStream(Reactor& reactor, Connection connection, SlotPool& slots,
                             bool checksums, Owner& owner)
    : slots_(slots), socket_(connection.socket().get()), checksums_(checksums), owner_(owner) {
  ::setsockopt(socket_, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &max_unsent_bytes,
               sizeof(max_unsent_bytes));
  stream_ = make_tcp_stream(reactor, std::move(connection), *this);
}

void BundledStream::send(const Envelope& envelope, const FrameHeader& header,
                         const std::byte* payload) {
  const EnvelopeTag tag{header.length, static_cast<std::uint8_t>(envelope.content), envelope.busy,
                        envelope.streams_wanted};
  FrameHeader outer{.kind = FrameKind::envelope,
                    .call = envelope.number,
                    .wave = envelope.ordered_taken,
                    .tag = std::bit_cast<std::uint32_t>(tag)};
  if (checksums_) outer.digest = checksum_of(outer, header, {payload, header.length});
  stream_->send(outer, nullptr, 0);
  if (envelope.content != Envelope::Content::none) stream_->send(header, payload, envelope.number);
}

void BundledStream::pace(std::uint64_t bytes_per_second) {
  if (!stream_ || std::exchange(pace_, bytes_per_second) == bytes_per_second) return;
  ::setsockopt(socket_, SOL_SOCKET, SO_MAX_PACING_RATE, &pace_, sizeof(pace_));
}

void BundledStream::close(bool orderly) {
  if (stream_ && !orderly) stream_->abandon();
  stream_.reset();
  slot_.reset();
}

Gauge BundledStream::gauge() const {
  std::vector<Gauge> gauges;
  stream_->read_gauges(gauges);
  return gauges.front();
}

bool BundledStream::heard() {
  const bool arrived = std::exchange(arrivals_seen_, stream_->arrivals()) != stream_->arrivals();
  return std::exchange(had_frame_, false) || (arrived && slot_);
}

bool BundledStream::awaits(const FrameHeader& header) const {
  return envelope_ && std::bit_cast<EnvelopeTag>(envelope_->tag).length == header.length &&
         header.length <= max_slot_bytes;
}

void BundledStream::on_frame(const FrameHeader& header, std::span<const std::byte> payload) {
  const bool is_outer = !envelope_;
  if (is_outer ? header.kind != FrameKind::envelope || !payload.empty() : !awaits(header)) {
    return fail_corrupt();
  }
  const FrameHeader outer = is_outer ? header : *std::exchange(envelope_, std::nullopt);
  const auto tag = std::bit_cast<EnvelopeTag>(outer.tag);
  const auto content = static_cast<Envelope::Content>(tag.content);
  if (is_outer && content != Envelope::Content::none) {
    envelope_ = header;
    return;
  }
  const FrameHeader inner = is_outer ? FrameHeader{} : header;
  if (content > Envelope::Content::bulk ||
      (checksums_ && outer.digest != checksum_of(outer, inner, payload))) {
    return fail_corrupt();
  }
  had_frame_ = true;
  owner_.on_envelope({content, outer.call, outer.wave,
                      static_cast<std::uint8_t>(tag.streams_wanted), tag.busy != 0},
                     inner, payload);
}

// A slice may prove corrupt, or come twice, so it cannot go straight to its place.
std::byte* BundledStream::place(const FrameHeader& header) {
  if (!awaits(header)) return nullptr;
  slot_ = slots_.take(header.length);
  if (!slot_) throw std::bad_alloc();
  return slot_.get();
}

void BundledStream::on_placed(const FrameHeader& header) {
  const Slot slot = std::move(slot_);
  on_frame(header, {slot.get(), header.length});
}

void BundledStream::fail_corrupt() { on_closed({ErrorCode::protocol, "a frame was corrupt"}); }

void BundledStream::on_closed(const Error& cause) {
  close(false);
  owner_.on_lost(*this, cause);
}

}  // namespace ferrule
