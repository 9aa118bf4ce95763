#include "engine/stream/bundle.h"

#include "engine/loop/reactor.h"

namespace ferrule {

Bundle::Bundle(Reactor& reactor, SlotPool& slots, BundleOptions options, Connection first,
               Path path, StreamHandler& handler)
    : Stream(reactor),
      slots_(slots),
      checksums_(options.checksums),
      protocol_(std::move(options), path, read_gauge(first.socket()).least_round_trip, *this,
                handler, reactor.counters()),
      flush_(reactor, [this] { protocol_.flush(); }),
      timer_(reactor, [this] { protocol_.tick(); }) {
  add(std::move(first), path);
}

void Bundle::add(Connection connection, Path path) {
  if (protocol_.full()) return reset_connection(connection.socket());
  protocol_.add(std::make_unique<BundledStream>(reactor_, std::move(connection), slots_, checksums_,
                                                static_cast<Owner&>(*this)),
                path);
}

void Bundle::on_envelope(const Envelope& envelope, const FrameHeader& header,
                         std::span<const std::byte> payload) {
  ++arrivals_;
  protocol_.on_envelope(envelope, header, payload);
}

void Bundle::retire(std::unique_ptr<CarrierIo> stream) { reactor_.retire(std::move(stream)); }

}  // namespace ferrule
