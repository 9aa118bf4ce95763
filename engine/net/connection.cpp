#include "engine/net/connection.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <optional>

#include "engine/base/diagnostics.h"

namespace ferrule {
namespace {

/// RFC 8446, section 5.5, allows one AES-GCM key about 360 GiB.
constexpr std::uint64_t bytes_per_key = std::uint64_t{64} << 30;

struct Outlet {
  int socket;
  int flags = 0;
};

/// OpenSSL's own socket BIO calls write(2), which raises SIGPIPE.
const BIO_METHOD* outlet_method() {
  static const BIO_METHOD* const method = [] {
    BIO_METHOD* made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "ferrule");
    FERRULE_ASSERT(made != nullptr);
    BIO_meth_set_write(made, [](BIO* bio, const char* data, int size) {
      const auto& outlet = *static_cast<const Outlet*>(BIO_get_data(bio));
      const auto sent =
          static_cast<int>(::send(outlet.socket, data, size, outlet.flags | MSG_NOSIGNAL));
      BIO_clear_retry_flags(bio);
      if (sent < 0 && errno == EAGAIN) BIO_set_retry_write(bio);
      return sent;
    });
    BIO_meth_set_ctrl(
        made, [](BIO*, int command, long, void*) -> long { return command == BIO_CTRL_FLUSH; });
    return made;
  }();
  return method;
}

Error handshake_error(int reason) {
  if (reason == SSL_R_WRONG_VERSION_NUMBER) {
    return {ErrorCode::protocol, "it does not speak TLS, so it lacks the secret that we have"};
  }
  // OpenSSL answers a wrong key with the first, and RFC 8446 asks for the second.
  if (reason == SSL_R_SSLV3_ALERT_ILLEGAL_PARAMETER || reason == SSL_R_TLSV1_ALERT_DECRYPT_ERROR) {
    return {ErrorCode::protocol, "it refused our secret"};
  }
  const char* text = ERR_reason_error_string(ERR_PACK(ERR_LIB_SSL, 0, reason));
  return make_error(ErrorCode::protocol, "it did not prove that it has the secret: {}",
                    text != nullptr ? text : "TLS failed");
}

ssize_t or_errno(ssize_t result) { return result < 0 ? -errno : result; }

}  // namespace

struct Connection::Tls {
  SecretPtr secret;
  SSL* ssl;
  Outlet outlet;
  std::uint64_t bytes_under_key = 0;
  std::optional<ssize_t> end{};  ///< What every call returns once the connection is over.
  int reason = 0;

  /// Makes one call to OpenSSL, whose queue of errors we share with the application's thread.
  template <class Function>
  ssize_t run(Function function) {
    if (end) return *end;
    ERR_clear_error();
    const int result = function();
    const int cause = errno;
    if (result > 0) return result;
    const int error = SSL_get_error(ssl, result);
    if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) return -EAGAIN;
    reason = ERR_GET_REASON(ERR_peek_error());
    ERR_clear_error();
    end = error == SSL_ERROR_ZERO_RETURN ? 0 : error == SSL_ERROR_SYSCALL ? -cause : -EBADMSG;
    return *end;
  }

  /// One record.
  ssize_t write(std::span<const std::byte> bytes, int flags) {
    outlet.flags = flags;
    const ssize_t result =
        run([&] { return SSL_write(ssl, bytes.data(), static_cast<int>(bytes.size())); });
    if (result <= 0) return result == 0 ? -EPIPE : result;
    // An end reads nothing until its update is written, so the two must not update at once.
    if ((bytes_under_key += result) >=
        bytes_per_key + (SSL_is_server(ssl) == 1 ? bytes_per_key / 61 : 0)) {
      bytes_under_key = 0;
      SSL_key_update(ssl, SSL_KEY_UPDATE_NOT_REQUESTED);
    }
    return result;
  }
};

void Connection::FreeTls::operator()(Tls* tls) const {
  SSL_free(tls->ssl);
  delete tls;
}

Result<void> Connection::secure(const SecretPtr& secret, Role role) {
  if (!secret) return {};
  tls_.reset(new Tls{secret, SSL_new(secret->context()), {socket_.get()}});
  BIO* outlet = tls_->ssl == nullptr ? nullptr : BIO_new(outlet_method());
  if (outlet == nullptr) return system_error("cannot start TLS", ENOMEM);
  BIO_set_data(outlet, &tls_->outlet);
  SSL_set0_wbio(tls_->ssl, outlet);
  if (SSL_set_rfd(tls_->ssl, socket_.get()) != 1) return system_error("cannot start TLS", ENOMEM);
  // We have no certificate and trust none, so no handshake ends without the key.
  if (role == Role::dials) SSL_set_verify(tls_->ssl, SSL_VERIFY_PEER, nullptr);
  role == Role::dials ? SSL_set_connect_state(tls_->ssl) : SSL_set_accept_state(tls_->ssl);
  return {};
}

Result<unsigned> Connection::shake_hands() {
  if (!tls_) return 0U;
  const ssize_t result = tls_->run([&] { return SSL_do_handshake(tls_->ssl); });
  if (result > 0) return 0U;
  if (result == -EAGAIN) return SSL_want_write(tls_->ssl) ? unsigned{POLLOUT} : unsigned{POLLIN};
  if (result == -EBADMSG) return handshake_error(tls_->reason);
  return Error{ErrorCode::unreachable,
               result == 0 ? "the connection was closed"
                           : std::generic_category().message(static_cast<int>(-result))};
}

bool Connection::vouched() const { return tls_ && SSL_session_reused(tls_->ssl) == 1; }

void Connection::read_ahead() {
  if (tls_) SSL_set_read_ahead(tls_->ssl, 1);
}

bool Connection::has_unread() const {
  return tls_ && (tls_->end || SSL_has_pending(tls_->ssl) == 1);
}

Descriptor Connection::release() {
  tls_.reset();
  return std::move(socket_);
}

ssize_t Connection::read(std::span<std::byte> bytes) {
  if (!tls_) return or_errno(::recv(socket_.get(), bytes.data(), bytes.size(), 0));
  ssize_t done = 0;
  while (done < std::ssize(bytes)) {
    const auto rest = bytes.subspan(done);
    const ssize_t result =
        tls_->run([&] { return SSL_read(tls_->ssl, rest.data(), static_cast<int>(rest.size())); });
    if (result <= 0) return done > 0 ? done : result;
    done += result;
  }
  return done;
}

ssize_t Connection::write(std::span<const std::byte> first, std::span<const std::byte> second,
                          int flags) {
  if (!tls_) {
    flags |= MSG_NOSIGNAL;
    if (second.empty()) return or_errno(::send(socket_.get(), first.data(), first.size(), flags));
    std::array<iovec, 2> parts{{{const_cast<std::byte*>(first.data()), first.size()},
                                {const_cast<std::byte*>(second.data()), second.size()}}};
    const msghdr message{nullptr, 0, parts.data(), parts.size(), nullptr, 0, 0};
    return or_errno(::sendmsg(socket_.get(), &message, flags));
  }
  const ssize_t total = std::ssize(first) + std::ssize(second);
  ssize_t done = 0;
  while (done < total) {
    const auto rest =
        done < std::ssize(first) ? first.subspan(done) : second.subspan(done - first.size());
    const bool last = done + std::min<ssize_t>(std::ssize(rest), SSL3_RT_MAX_PLAIN_LENGTH) == total;
    const ssize_t result = tls_->write(rest, last ? flags : MSG_MORE);
    if (result < 0) return done > 0 ? done : result;
    done += result;
  }
  return done;
}

}  // namespace ferrule
