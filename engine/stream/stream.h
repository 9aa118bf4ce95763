// A two-way flow of frames: a TCP connection, a bundle of them, or a pair of rings in shared
// memory.
#pragma once

#include <ferrule/options.h>
#include <ferrule/result.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/loop/events.h"
#include "engine/net/connection.h"
#include "engine/net/frame.h"
#include "engine/net/remote_payload.h"
#include "engine/stream/gauge.h"

namespace ferrule {

/// Over TCP, `send` copies a payload up to this size, and borrows a larger one.
inline constexpr std::size_t max_copied_bytes = 8192;

/// A handler may send on the stream, or drop it, in any of these. None is called from `send`.
class StreamHandler {
 public:
  /// A whole frame. The payload is valid until this returns.
  virtual void on_frame(const FrameHeader& header, std::span<const std::byte> payload) = 0;
  /// Asked first about a large frame. True skips it.
  [[nodiscard]] virtual bool ignores(const FrameHeader&) const { return false; }
  /// A large frame has begun: where shall its payload go? Null refuses it and ends the stream.
  /// Several may be placed before the first `on_placed`, and they end in the same order. Until then
  /// the bytes may be wrong.
  virtual std::byte* place(const FrameHeader& header) = 0;
  virtual void on_placed(const FrameHeader& header) = 0;
  /// A frame whose payload lies in another process. The handler may read it until this returns.
  virtual void on_remote(const FrameHeader&, const RemotePayload&) {}
  /// The stream has let go of a payload for which `send` returned false.
  virtual void on_sent(std::uint64_t token) = 0;
  /// The last call. The stream writes none of the handler's memory any more. Over TCP, `closed`
  /// says that the other end closed in an orderly way.
  virtual void on_closed(const Error& cause) = 0;

 protected:
  ~StreamHandler() = default;
};

class Stream : public Retirable {
 public:
  explicit Stream(Reactor& reactor) : reactor_(reactor) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  /// Queues a frame of `header.length` bytes of payload. True if they were copied; otherwise the
  /// stream borrows them until `on_sent(token)`, or until it is closed.
  virtual bool send(const FrameHeader& header, const std::byte* payload, std::uint64_t token) = 0;

  /// What has been queued, and has not yet left this process.
  [[nodiscard]] virtual std::size_t backlog_bytes() const = 0;

  /// Appends one for each connection.
  virtual void read_gauges(std::vector<Gauge>& gauges) const = 0;

  /// Gives up all the handler's memory, and stays open. No `on_sent` or `on_placed` follows for
  /// what was under way, and those frames arrive whole or not at all. False if it cannot do that
  /// now. Then, or if this throws, it must be closed.
  [[nodiscard]] virtual bool let_go() = 0;

  /// A TCP stream hands the kernel nothing more, even of a frame that it has begun, until it is
  /// told otherwise.
  virtual void hold_back(bool /*is_held*/) {}

  /// Makes the close that must follow look like a fault to the other end.
  virtual void abandon() {}
  /// The other end is out of the group, so the close that must follow need not spare it.
  virtual void forsake() {}

  /// Grows whenever something arrives, be it part of a frame.
  [[nodiscard]] std::uint64_t arrivals() const { return arrivals_; }

 protected:
  /// It allocates nothing, and does not wait. Borrowed payloads may stay pinned: `Reactor::pins`.
  virtual void close() = 0;

  Reactor& reactor_;
  std::uint64_t arrivals_ = 0;

  friend struct CloseStream;
};

/// Closes at once, but frees the stream only after its running callback has returned.
struct CloseStream {
  void operator()(Stream* stream) const;
};

using StreamPtr = std::unique_ptr<Stream, CloseStream>;

/// `zero_copy` is for a stream that is a whole link. Any other copies what it sends, takes no lent
/// frames, and in `let_go` gives up only what it sends.
StreamPtr make_tcp_stream(Reactor& reactor, Connection connection, StreamHandler& handler,
                          std::optional<ZeroCopy> zero_copy = std::nullopt);

/// Makes fresh rings, and sends them with `hello` over a Unix socket. With a `patience` the stream
/// lends large payloads. When it closes, they stay pinned for a reader that has been stuck for
/// less.
Result<StreamPtr> dial_shared_stream(Reactor& reactor, Descriptor socket, const FrameHeader& hello,
                                     StreamHandler& handler, std::optional<Duration> patience = {});

/// The other end of `dial_shared_stream`.
Result<StreamPtr> accept_shared_stream(Reactor& reactor, Descriptor socket, const Descriptor& rings,
                                       StreamHandler& handler,
                                       std::optional<Duration> patience = {});

}  // namespace ferrule
