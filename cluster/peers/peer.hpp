// A connection between two machines, as frames. It belongs to one thread, and only `wait` and `close` block.
#pragma once

#include <poll.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "cluster/peers/protocol.hpp"
#include "cluster/peers/tls.hpp"

namespace agentgpu::cluster {

// The frame that `bytes` begin with, if all of it is there. Throws `Broken` if it is too large.
std::optional<Frame> first_frame(std::string_view bytes);

// Any function may throw `Broken`.
class Peer {
 public:
  // It breaks once `stop_fd` is readable.
  Peer(TlsStream stream, int stop_fd, int64_t silence_ns);

  // They see every frame, pings too, and may throw.
  std::function<void(FrameHead&)> on_send = [](FrameHead&) {};
  std::function<void(const FrameHead&)> on_receive = [](const FrameHead&) {};

  void set_silence(int64_t silence_ns) { silence_ns_ = silence_ns; }
  [[nodiscard]] int fd() const { return stream_.fd(); }
  // Of the last frame that was received.
  [[nodiscard]] int64_t last_stamp_ns() const { return last_stamp_ns_; }

  // It goes out with the next `wait`.
  void send(FrameKind kind, std::string_view body = {});
  [[nodiscard]] size_t unsent_bytes() const { return output_.size() - sent_; }
  // Nothing more should be taken from a client for now.
  [[nodiscard]] bool is_behind() const { return unsent_bytes() >= 1 << 20; }

  // The next that has come, other than a ping. Its body is valid until the next `wait`.
  std::optional<Frame> receive();
  // Waits for one.
  Frame await();
  std::string_view await(FrameKind kind);

  // Until bytes come, one of two `others` is ready, or `until_ns`. It may return early.
  void wait(std::span<pollfd> others = {}, int64_t until_ns = INT64_MAX);

  // Sends what is left, and waits for the other side to close. Or else a reset could overtake the last
  // frames.
  void close();

 private:
  void flush();
  void fill();

  TlsStream stream_;
  int stop_fd_;
  int64_t silence_ns_;
  int64_t heard_ns_;
  int64_t said_ns_;
  int64_t last_stamp_ns_ = 0;
  std::string input_;
  size_t taken_ = 0;
  bool may_have_more_ = false;
  std::string output_;
  size_t sent_ = 0;
  std::string end_;  // Why it has broken. What came before that is still handed out.
};

// Throws `Broken`.
[[noreturn]] void reject(const Frame& unexpected);

}  // namespace agentgpu::cluster
