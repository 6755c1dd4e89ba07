#include "cluster/peers/peer.hpp"

#include <fmt/core.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "shm/assert.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::cluster {
namespace {

constexpr int64_t kPingsInSilence = 5;
constexpr size_t kFilledBytesMax = 1 << 20;  // In one go.
constexpr int kClosingMs = 1000;

}  // namespace

std::optional<Frame> first_frame(std::string_view bytes) {
  if (bytes.size() < sizeof(FrameHead)) return std::nullopt;
  const auto head = shm::body_of<FrameHead>(bytes);
  if (head.bytes > kPeerFrameBytesMax) throw Broken(fmt::format("it sent a frame of {} bytes", head.bytes));
  if (bytes.size() < sizeof head + head.bytes) return std::nullopt;
  return Frame{head, bytes.substr(sizeof head, head.bytes)};
}

void reject(const Frame& unexpected) {
  throw Broken(
      fmt::format("it sent a frame of kind {} out of turn", static_cast<uint32_t>(unexpected.head.kind)));
}

Peer::Peer(TlsStream stream, int stop_fd, int64_t silence_ns)
    : stream_(std::move(stream)),
      stop_fd_(stop_fd),
      silence_ns_(silence_ns),
      heard_ns_(shm::monotonic_ns()),
      said_ns_(heard_ns_) {}

void Peer::send(FrameKind kind, std::string_view body) {
  AGENTGPU_ASSERT(body.size() <= kPeerFrameBytesMax);
  FrameHead head{kind, static_cast<uint32_t>(body.size()), 0, {}};
  on_send(head);
  (output_ += shm::as_body(head)) += body;
  said_ns_ = shm::monotonic_ns();
}

std::optional<Frame> Peer::receive() {
  while (const std::optional<Frame> frame = first_frame(std::string_view(input_).substr(taken_))) {
    taken_ += sizeof(FrameHead) + frame->body.size();
    on_receive(frame->head);
    last_stamp_ns_ = frame->head.stamp_ns;
    if (frame->head.kind != FrameKind::kPing) return frame;
  }
  return std::nullopt;
}

Frame Peer::await() {
  for (;; wait()) {
    if (const std::optional<Frame> frame = receive()) return *frame;
  }
}

std::string_view Peer::await(FrameKind kind) {
  const Frame frame = await();
  if (frame.head.kind != kind) reject(frame);
  return frame.body;
}

void Peer::wait(std::span<pollfd> others, int64_t until_ns) {
  if (!end_.empty()) throw Broken(end_);
  const int64_t now_ns = shm::monotonic_ns();
  const int64_t ping_period_ns = silence_ns_ / kPingsInSilence;
  if (now_ns >= said_ns_ + ping_period_ns) send(FrameKind::kPing);
  const bool was_behind = is_behind();
  flush();
  input_.erase(0, std::exchange(taken_, 0));

  const auto events = static_cast<short>(stream_.awaits_room() ? POLLIN | POLLOUT : POLLIN);
  std::array<pollfd, 4> watched{{{stream_.fd(), events, 0}, {stop_fd_, POLLIN, 0}}};
  AGENTGPU_ASSERT(others.size() <= 2);
  std::ranges::copy(others, watched.begin() + 2);
  const bool has_news = may_have_more_ || first_frame(input_) || was_behind != is_behind();
  const int64_t wait_ns =
      has_news ? 0 : std::max<int64_t>(std::min(until_ns, said_ns_ + ping_period_ns) - now_ns, 0);
  const timespec limit{wait_ns / 1'000'000'000, wait_ns % 1'000'000'000};
  ::ppoll(watched.data(), 2 + others.size(), &limit, nullptr);
  std::copy_n(watched.begin() + 2, others.size(), others.begin());

  if (may_have_more_ || (watched[0].revents & ~POLLOUT) != 0) fill();
  // The caller gets one more turn, to pass on that its client has left.
  if (watched[1].revents != 0) end_ = "the term is over, or this machine is stopping";
  if (shm::monotonic_ns() - heard_ns_ > silence_ns_)
    end_ = fmt::format("it has said nothing for {} ms", silence_ns_ / 1'000'000);
}

void Peer::flush() {
  while (sent_ < output_.size()) {
    const size_t count = stream_.write(std::string_view(output_).substr(sent_));
    if (count == 0) break;
    sent_ += count;
  }
  if (2 * sent_ >= output_.size()) output_.erase(0, std::exchange(sent_, 0));
}

void Peer::fill() try {
  std::array<char, 1 << 14> record;
  may_have_more_ = true;
  for (const size_t most = input_.size() + kFilledBytesMax; may_have_more_ && input_.size() < most;) {
    const size_t count = stream_.read(record);
    input_.append(record.data(), count);
    may_have_more_ = count > 0;
    if (count > 0) heard_ns_ = shm::monotonic_ns();
  }
} catch (const Broken& broken) {
  end_ = broken.what();
}

void Peer::close() try {
  pollfd watched{stream_.fd(), POLLOUT, 0};
  for (flush(); unsent_bytes() > 0; flush()) {
    if (!stream_.awaits_room() || ::poll(&watched, 1, kClosingMs) <= 0) return;
  }
  ::shutdown(stream_.fd(), SHUT_WR);
  watched.events = POLLRDHUP;
  ::poll(&watched, 1, kClosingMs);
} catch (const Broken&) {  // NOLINT(bugprone-empty-catch): nobody is left to tell.
}

}  // namespace agentgpu::cluster
