// TLS 1.3 between machines that have the same key. There are no certificates.
#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "cluster/database/schema.hpp"
#include "shm/descriptor.hpp"

struct ssl_ctx_st;  // NOLINT(readability-identifier-naming)
struct ssl_st;      // NOLINT(readability-identifier-naming)

namespace agentgpu::cluster {

// Any thread may make streams with it. It must outlive them.
class TlsContext {
 public:
  explicit TlsContext(const Key& key);
  TlsContext(const TlsContext&) = delete;
  TlsContext& operator=(const TlsContext&) = delete;

 private:
  friend class TlsStream;

  struct Free {
    void operator()(ssl_ctx_st* context) const;
  };

  Key key_;
  std::unique_ptr<ssl_ctx_st, Free> context_;
};

// On a non-blocking socket. The handshake is a part of the first reads and writes, which throw `Broken`.
class TlsStream {
 public:
  enum class Side { kConnecting, kAccepting };

  TlsStream(const TlsContext& context, shm::Descriptor socket, Side side);

  // Each returns how many bytes it has moved: none if it has to wait.
  size_t read(std::span<char> room);
  size_t write(std::string_view bytes);

  [[nodiscard]] int fd() const { return socket_.get(); }
  // Whether the last write waits for room in the socket, and not for the other side's handshake.
  [[nodiscard]] bool awaits_room() const { return awaits_room_; }

 private:
  struct Free {
    void operator()(ssl_st* stream) const;
  };

  int wait_or_throw(int result);

  shm::Descriptor socket_;
  std::unique_ptr<ssl_st, Free> stream_;
  bool awaits_room_ = false;
};

}  // namespace agentgpu::cluster
