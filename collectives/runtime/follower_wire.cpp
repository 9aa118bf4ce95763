#include "collectives/runtime/follower_wire.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

namespace ferrule::publishing {
namespace {

/// What lies unsent in the kernel cannot be taken back, when a wish changes or a call begins.
Connection with_short_queue(Connection connection, int bytes) {
  ::setsockopt(connection.socket().get(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &bytes, sizeof(bytes));
  return connection;
}

}  // namespace

Wire::Wire(Reactor& reactor, Connection connection, int queued_bytes, Callbacks callbacks)
    : callbacks_(std::move(callbacks)),
      stream_(
          make_tcp_stream(reactor, with_short_queue(std::move(connection), queued_bytes), *this)) {}

void Wire::send(const Frame& frame) {
  FrameHeader header{.kind = frame.kind,
                     .call = frame.root,
                     .digest = frame.sequence,
                     .wave = frame.shard,
                     .tag = frame.tag};
  header.length = frame.payload ? frame.payload->size() : 0;
  outgoing_.push_back(frame.payload);
  if (stream_->send(header, frame.payload ? frame.payload->data() : nullptr, 0)) {
    outgoing_.pop_back();
  }
}

void Wire::tick() {
  silent_ticks_ = silent_ticks() + 1;
  arrivals_ = stream_->arrivals();
  if (backlog_bytes() == 0) send({});
}

// Each callback is copied first, since running it may destroy the original.
void Wire::deliver(const FrameHeader& header, Bytes payload) const {
  const auto callback = callbacks_.on_frame;
  callback({header.kind, header.call, header.digest, header.wave, header.tag, std::move(payload)});
}

void Wire::on_frame(const FrameHeader& header, std::span<const std::byte> payload) {
  deliver(header, copy_of(payload));
}

std::byte* Wire::place(const FrameHeader& header) {
  if (header.length > max_payload_bytes) return nullptr;
  incoming_ = allocate_bytes(header.length);
  return incoming_->data();
}

void Wire::on_placed(const FrameHeader& header) { deliver(header, std::move(incoming_)); }

void Wire::on_sent(std::uint64_t /*token*/) {
  outgoing_.pop_front();
  const auto callback = callbacks_.on_sent;
  callback();
}

void Wire::on_closed(const Error& /*cause*/) {
  const auto callback = callbacks_.on_closed;
  callback();
}

}  // namespace ferrule::publishing
