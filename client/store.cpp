#include "client/store.hpp"

#include <sys/socket.h>

#include <array>
#include <random>

#include "shm/atomics.hpp"

namespace agentgpu::client {
namespace {

constexpr int64_t kRetryNs = 10'000'000;

uint64_t random_id() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

}  // namespace

Store::Store(const std::string& socket, uint64_t client_id, ReconnectTimeout timeout)
    : socket_(lasting_path(socket)),
      identity_{client_id, random_id()},
      timeout_(timeout),
      connection_(socket) {
  info_ = shm::body_of<shm::StoreInfo>(
      connection_->ask(shm::MessageKind::kStore, shm::MessageKind::kDone, shm::as_body(identity_)).body);
  waker_.follow(connection_->fd());
}

void Store::require_usable() const {
  if (forks_ != forks) throw Error(AGENTGPU_ERROR_CLOSED, "a forked child needs a store handle of its own");
  if (closure_) throw Error(*closure_);
}

void Store::submit(std::span<const agentgpu_request> requests) {
  require_usable();
  if (!batch_.is_done()) throw Error(AGENTGPU_ERROR_INVALID, "the store's last batch is not done");
  batch_ = Batch(requests, batch_.end_number());
  if (batch_.is_done() || lost_ns_) return;
  begin_frame();
  send_frame();  // The next wait finds out if that has failed.
}

bool Store::wait(int64_t until_ns) {
  for (advance(); !batch_.is_done(); advance()) {
    if (until_ns == 0 || !await_readable(fd(), until_ns)) return false;
  }
  return true;
}

void Store::advance() {
  require_usable();
  while (!batch_.is_done() && (!lost_ns_ || reconnect()) && exchange()) {
  }
  require_usable();
}

// Returns whether one has taken us back.
bool Store::reconnect() {
  const int64_t now_ns = shm::monotonic_ns();
  waker_.wake_at(now_ns + kRetryNs);
  try {
    if (!connection_) {
      connection_.emplace(socket_, Connection::Mode::kNonBlocking);
      waker_.follow(connection_->fd());
      connection_->send(shm::MessageKind::kStore, shm::as_body(identity_));
    }
    if (await_readable(connection_->fd(), now_ns)) {
      connection_->receive(shm::MessageKind::kDone);
      lost_ns_.reset();
      waker_.wake_at(kNeverNs);
      begin_frame();
      return true;
    }
  } catch (const Error& error) {
    if (error.code() != AGENTGPU_ERROR_NO_DAEMON) closure_ = error;
    lose_daemon(error.what());
  }
  if (!closure_ && now_ns - lost_ns_.value_or(now_ns) >= timeout_.ns(is_in_cluster()))
    throw Error(AGENTGPU_ERROR_NO_DAEMON, "the daemon has not come back for the store: " + loss_);
  return false;
}

// Returns whether there may be more to do at once.
bool Store::exchange() {
  const int socket = connection_.value().fd();
  if (sent_ < frame_.size() && send_frame()) return sent_ == frame_.size();
  std::array<char, 1 << 16> buffer;
  const ssize_t got = ::recv(socket, buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (got < 0 && errno == EAGAIN) return false;
  if (got <= 0) {
    lose_daemon("it hung up");
    return !closure_;
  }
  reply_.append(buffer.data(), got);
  if (reply_.size() < sizeof(shm::ReplyHead) + shm::body_of<shm::ReplyHead>(reply_).bytes) return true;
  batch_.take_reply(reply_);
  if (!batch_.is_done()) begin_frame();
  return true;
}

void Store::begin_frame() {
  frame_ = batch_.next_frame();
  sent_ = 0;
  reply_.clear();
}

// Returns false if the daemon has hung up.
bool Store::send_frame() {
  const ssize_t sent = ::send(connection_.value().fd(), frame_.data() + sent_, frame_.size() - sent_,
                              MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent < 0 && errno != EAGAIN) return false;
  sent_ += std::max<ssize_t>(sent, 0);
  waker_.await_room(sent_ < frame_.size());
  return true;
}

void Store::lose_daemon(const std::string& cause) {
  waker_.follow(-1);
  connection_.reset();
  loss_ = cause;
  lost_ns_ = lost_ns_.value_or(shm::monotonic_ns());
  if (identity_.client_id == 0)
    closure_.emplace(AGENTGPU_ERROR_CLOSED, "the daemon has gone, and the store's last writes may be lost");
}

}  // namespace agentgpu::client
