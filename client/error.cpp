#include "client/error.hpp"

#include <array>

#include "shm/records.hpp"

namespace {

thread_local std::array<char, 8192> last_error;

template <size_t N>
const char* text_at(const std::array<const char*, N>& texts, int index) {
  return static_cast<size_t>(index) < N ? texts[index] : "";
}

}  // namespace

int agentgpu::client::fail(int code, std::string_view cause) noexcept {
  last_error[cause.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return code;
}

const char* agentgpu_last_error() { return last_error.data(); }

const char* agentgpu_status_text(int status) {
  return text_at(std::array{"applied", "timer", "duplicate", "stale", "ignored", "refused"}, status);
}

const char* agentgpu_reason_text(int reason) {
  constexpr std::array kTexts{"",
                              "malformed record in the input ring",
                              "no such session",
                              "unknown program",
                              "unknown event",
                              "unknown field",
                              "unknown var",
                              "index outside the call's count",
                              "the session table is full (with shards: the share that this key falls in)",
                              "the namespace is at its quota of sessions (with shards: in this key's share)",
                              "unknown queue",
                              "this client already serves another queue",
                              "more than 64 automatic moves in one step",
                              "more than 256 copies of a call",
                              "more than 4294967294 calls",
                              "the daemon is draining",
                              "a namespace has at most 4 tails at a time, and a daemon 16",
                              "the key of a claim must start with agentgpu/shared/"};
  static_assert(kTexts.size() == static_cast<size_t>(agentgpu::shm::Reason::kNotShared) + 1);
  static_assert(agentgpu::limits::kWatchesInSpace == 4 && agentgpu::limits::kWatches == 16);
  return text_at(kTexts, reason);
}
