#include "client/reconnector.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "agentgpu/agentgpu.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::client {
namespace {

constexpr int64_t kNsPerMs = 1'000'000;
constexpr int64_t kDefaultReconnectMs = 30'000;
constexpr int64_t kDefaultClusterReconnectMs = 3'600'000;
constexpr int64_t kBackoffNsMax = 50 * kNsPerMs;
// Enough for an idle daemon, so that a caller who seldom looks is not timed out between two replies.
constexpr int64_t kBriefWaitNs = 5 * kNsPerMs;
// A daemon that listens gets this long to answer, even when the time is up.
constexpr int64_t kGraceNs = 1000 * kNsPerMs;

}  // namespace

ReconnectTimeout reconnect_timeout() {
  const char* const value = ::secure_getenv("AGENTGPU_RECONNECT_MS");
  const std::string_view text = value != nullptr ? value : "";
  if (text.empty()) return {kDefaultReconnectMs * kNsPerMs, kDefaultClusterReconnectMs * kNsPerMs};
  uint32_t reconnect_ms = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), reconnect_ms);
  if (error != std::errc() || end != text.end()) {
    throw std::invalid_argument("AGENTGPU_RECONNECT_MS must be a whole number from 0 to 4294967295, not '" +
                                std::string(text.substr(0, 40)) + "'");
  }
  return {reconnect_ms * kNsPerMs, reconnect_ms * kNsPerMs};
}

Reconnector::Reconnector(std::string socket, uint64_t client_id, int64_t reconnect_ns)
    : socket_(std::move(socket)),
      client_id_(client_id),
      reconnect_ns_(reconnect_ns),
      began_ns_(shm::monotonic_ns()) {}

std::optional<Grant> Reconnector::advance() {
  advanced_ns_ = shm::monotonic_ns();
  if (handshake_) {
    if (auto grant = attempt(0)) return grant;
  } else if (advanced_ns_ >= overdue_ns()) {
    retry_ns_ = 0;  // Never say that there is no daemon without having looked.
  }
  if (!handshake_ && advanced_ns_ >= retry_ns_) {
    if (auto grant = attempt(kBriefWaitNs)) return grant;
  }
  if (advanced_ns_ < overdue_ns()) return std::nullopt;
  throw Error(AGENTGPU_ERROR_NO_DAEMON,
              "the daemon has gone, and did not come back within " +
                  std::to_string(reconnect_ns_ / kNsPerMs) +
                  " ms (AGENTGPU_RECONNECT_MS): " + (handshake_ ? "no reply at " + socket_ : last_failure_));
}

std::optional<Grant> Reconnector::try_now() {
  if (handshake_) {
    if (auto grant = attempt(0)) return grant;
  }
  return attempt(kReplyTimeoutNs);
}

std::optional<Grant> Reconnector::attempt(int64_t wait_ns) try {
  if (!handshake_) {
    attempted_ns_ = shm::monotonic_ns();
    handshake_.emplace(Connection(socket_, Connection::Mode::kNonBlocking), client_id_);
  }
  if (!handshake_->proceed(shm::monotonic_ns() + wait_ns)) return std::nullopt;
  return handshake_->take();
} catch (const Error& error) {
  if (error.code() == AGENTGPU_ERROR_CLOSED || error.code() == AGENTGPU_ERROR_VERSION) throw;
  note_failure(error.what());
  return std::nullopt;
} catch (const std::runtime_error& error) {
  note_failure(error.what());
  return std::nullopt;
}

void Reconnector::note_failure(const char* cause) {
  const NoFork scope;  // A child may come to destroy these.
  handshake_.reset();
  last_failure_ = cause;
  // The end of an attempt that began long ago says nothing of whether a daemon is there now.
  const int64_t now_ns = shm::monotonic_ns();
  retry_ns_ = now_ns - attempted_ns_ > kGraceNs ? 0 : now_ns + backoff_ns_;
  backoff_ns_ = std::min(2 * backoff_ns_, kBackoffNsMax);
}

int64_t Reconnector::overdue_ns() const {
  return std::max(began_ns_ + reconnect_ns_, handshake_ ? attempted_ns_ + kGraceNs : 0);
}

int64_t Reconnector::due_ns() const {
  const int64_t report_ns = advanced_ns_ < overdue_ns() ? overdue_ns() : kNeverNs;
  return std::min(report_ns, handshake_ ? kNeverNs : retry_ns_);
}

}  // namespace agentgpu::client
