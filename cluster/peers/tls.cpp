#include "cluster/peers/tls.hpp"

#include <fmt/core.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>

#include "cluster/peers/protocol.hpp"
#include "cluster/shared_library.hpp"

namespace agentgpu::cluster {
namespace {

struct OpenSsl {
  SharedLibrary library{"libssl.so.3", "libssl3"};
  AGENTGPU_IMPORT(ERR_clear_error);
  AGENTGPU_IMPORT(ERR_get_error);
  AGENTGPU_IMPORT(ERR_reason_error_string);
  AGENTGPU_IMPORT(SSL_CTX_ctrl);
  AGENTGPU_IMPORT(SSL_CTX_free);
  AGENTGPU_IMPORT(SSL_CTX_get_ex_data);
  AGENTGPU_IMPORT(SSL_CTX_new);
  AGENTGPU_IMPORT(SSL_CTX_set_ciphersuites);
  AGENTGPU_IMPORT(SSL_CTX_set_ex_data);
  AGENTGPU_IMPORT(SSL_CTX_set_num_tickets);
  AGENTGPU_IMPORT(SSL_CTX_set_psk_client_callback);
  AGENTGPU_IMPORT(SSL_CTX_set_psk_server_callback);
  AGENTGPU_IMPORT(SSL_free);
  AGENTGPU_IMPORT(SSL_get_SSL_CTX);
  AGENTGPU_IMPORT(SSL_get_error);
  AGENTGPU_IMPORT(SSL_is_init_finished);
  AGENTGPU_IMPORT(SSL_new);
  AGENTGPU_IMPORT(SSL_read_ex);
  AGENTGPU_IMPORT(SSL_set_accept_state);
  AGENTGPU_IMPORT(SSL_set_connect_state);
  AGENTGPU_IMPORT(SSL_set_fd);
  AGENTGPU_IMPORT(SSL_set_verify);
  AGENTGPU_IMPORT(SSL_write_ex);
  AGENTGPU_IMPORT(TLS_method);
};

const OpenSsl& ssl() {
  static const OpenSsl kFunctions;
  return kFunctions;
}

unsigned give_key(SSL* stream, const char* /*identity*/, unsigned char* to, unsigned room) {
  const Key& key = *static_cast<const Key*>(ssl().SSL_CTX_get_ex_data(ssl().SSL_get_SSL_CTX(stream), 0));
  if (room < key.size()) return 0;
  std::ranges::copy(key, to);
  return sizeof key;
}

unsigned offer_key(SSL* stream, const char* /*hint*/, char* identity, unsigned identity_room,
                   unsigned char* to, unsigned room) {
  *fmt::format_to_n(identity, identity_room - 1, "agentgpu").out = '\0';
  return give_key(stream, identity, to, room);
}

}  // namespace

TlsContext::TlsContext(const Key& key) : key_(key), context_(ssl().SSL_CTX_new(ssl().TLS_method())) {
  SSL_CTX* const context = context_.get();
  // A key from these callbacks goes with SHA-256.
  if (context == nullptr ||
      ssl().SSL_CTX_ctrl(context, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION, nullptr) != 1 ||
      ssl().SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1)
    throw std::runtime_error("this OpenSSL has no TLS 1.3 with AES-128-GCM");
  ssl().SSL_CTX_set_ex_data(context, 0, &key_);
  ssl().SSL_CTX_set_psk_client_callback(context, offer_key);
  ssl().SSL_CTX_set_psk_server_callback(context, give_key);
  ssl().SSL_CTX_set_num_tickets(context, 0);
  ssl().SSL_CTX_ctrl(context, SSL_CTRL_MODE,
                     SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER, nullptr);
  ssl().SSL_CTX_ctrl(context, SSL_CTRL_SET_READ_AHEAD, 1, nullptr);
}

void TlsContext::Free::operator()(ssl_ctx_st* context) const { ssl().SSL_CTX_free(context); }
void TlsStream::Free::operator()(ssl_st* stream) const { ssl().SSL_free(stream); }

TlsStream::TlsStream(const TlsContext& context, shm::Descriptor socket, Side side)
    : socket_(std::move(socket)), stream_(ssl().SSL_new(context.context_.get())) {
  if (!stream_ || ssl().SSL_set_fd(stream_.get(), fd()) != 1) throw Broken("cannot begin TLS");
  if (side == Side::kAccepting) {
    ssl().SSL_set_accept_state(stream_.get());  // It has no certificate, so only the key can succeed.
  } else {
    // No authority is trusted, so a server that shows a certificate in place of the key is refused.
    ssl().SSL_set_verify(stream_.get(), SSL_VERIFY_PEER, nullptr);
    ssl().SSL_set_connect_state(stream_.get());
  }
}

size_t TlsStream::read(std::span<char> room) {
  size_t count = 0;
  errno = 0;
  if (const int result = ssl().SSL_read_ex(stream_.get(), room.data(), room.size(), &count); result != 1)
    wait_or_throw(result);
  return count;
}

size_t TlsStream::write(std::string_view bytes) {
  size_t count = 0;
  errno = 0;
  const int result = ssl().SSL_write_ex(stream_.get(), bytes.data(), bytes.size(), &count);
  awaits_room_ = result != 1 && wait_or_throw(result) == SSL_ERROR_WANT_WRITE;
  return count;
}

int TlsStream::wait_or_throw(int result) {
  const int system_error = errno;
  const int error = ssl().SSL_get_error(stream_.get(), result);
  if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) return error;
  const char* const reason = ssl().ERR_reason_error_string(ssl().ERR_get_error());
  ssl().ERR_clear_error();
  if (error == SSL_ERROR_SYSCALL && system_error != 0)
    throw Broken(std::generic_category().message(system_error));
  if (reason == nullptr || std::string_view(reason).starts_with("unexpected eof")) throw Broken("it hung up");
  if (ssl().SSL_is_init_finished(stream_.get()) == 1) throw Broken(reason);
  throw Broken(fmt::format("it does not speak TLS with this cluster's key ({})", reason));
}

}  // namespace agentgpu::cluster
