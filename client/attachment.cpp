// Submitting, polling and waiting. If no daemon serves the client, each calls `restore_service` first.
#include "client/attachment.hpp"

#include <algorithm>
#include <ctime>

#include "client/error.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::client {
namespace {

// Longer than a slow disk takes for a commit.
constexpr int64_t kSilenceNs = 20'000'000;

// The time of the kernel's last tick, which takes no system call on any clock source.
int64_t coarse_ns() {
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

}  // namespace

int Attachment::submit(std::span<const agentgpu_input> inputs) {
  if (!is_served()) [[unlikely]] {
    if (const int error = restore_service()) return error;
  }
  if (inputs.empty()) return 0;
  const size_t taken = channel_.submit(inputs);
  if (taken == 0) return refuse(inputs.front());
  if (channel_.must_ring_for_inputs()) ring();
  return static_cast<int>(taken);
}

int Attachment::refuse(const agentgpu_input& input) {
  if (const char* problem = problem_with(input)) return fail(AGENTGPU_ERROR_INVALID, problem);
  if (survives_restarts()) check_on_silence();
  return fail(AGENTGPU_ERROR_FULL, "the input ring is full; read decisions and submit again");
}

void Attachment::submit_query(const Query& query) {
  if (!is_served()) detail::checked(restore_service());
  if (!channel_.submit_query(query)) throw Error(AGENTGPU_ERROR_FULL, "the input ring is full");
  if (channel_.must_ring_for_inputs()) ring();
}

int Attachment::poll(std::span<agentgpu_decision> decisions) {
  if (!is_served()) [[unlikely]] {
    return poll_unserved(decisions);
  }
  const size_t count = channel_.poll(decisions);
  if (count > 0) {
    check_ns_ = 0;
    if (channel_.must_ring_for_room()) ring();
  } else if (survives_restarts()) {
    check_on_silence();
  }
  return static_cast<int>(count);
}

// An error comes only after every decision that was made before it.
[[gnu::cold]] int Attachment::poll_unserved(std::span<agentgpu_decision> decisions) {
  const int error = restore_service();
  const size_t count = forks_ == forks ? channel_.poll(decisions) : 0;
  if (count == 0) return error;
  if (channel_.must_ring_for_room()) ring();
  return static_cast<int>(count);
}

[[gnu::noinline]] void Attachment::ring() {
  if (!is_disconnected_ && !shm::ring_bell(connection_.fd())) is_disconnected_ = true;
}

// A daemon that is killed leaves no mark in the rings.
[[gnu::noinline]] void Attachment::check_on_silence() {
  const int64_t now_ns = coarse_ns();
  if (now_ns < check_ns_) return;
  if (check_ns_ != 0 && connection_.has_hung_up()) is_disconnected_ = true;
  check_ns_ = now_ns + kSilenceNs;
}

int Attachment::wait(std::span<agentgpu_decision> decisions, int timeout_ms) {
  if (decisions.empty()) return fail(AGENTGPU_ERROR_INVALID, "agentgpu_wait needs room for a decision");
  if (const int count = poll(decisions)) return count;
  const int64_t start_ns = shm::monotonic_ns();
  const int64_t until_ns = timeout_ms < 0 ? kNeverNs : start_ns + int64_t{timeout_ms} * 1'000'000;
  spin_.note_busy();
  for (int64_t now_ns = start_ns; now_ns < until_ns; now_ns = shm::monotonic_ns()) {
    spin_.note_idle(now_ns, shm::kThreadSpinWindowNs);
    if (!spin_.should_sleep()) {
      shm::relax();
    } else if (const int error = sleep_until(until_ns)) {
      return error;
    }
    if (const int count = poll(decisions)) {
      spin_.note_arrival();
      return count;
    }
  }
  return 0;
}

int Attachment::sleep_until(int64_t until_ns) {
  if (const int awake = arm()) return std::min(awake, 0);
  return guarded([&] {
    if (reconnector_) {
      await_readable(reconnector_->fd(), std::min(until_ns, reconnector_->due_ns()));
    } else {
      await_readable(connection_.fd(), until_ns);
    }
  });
}

int Attachment::arm() {
  if (forks_ != forks) {
    if (const int error = restore_service()) return error;
  }
  bool may_sleep = false;
  const int error = guarded([&] {
    if (reconnector_) {
      may_sleep = !channel_.has_unread_decisions() && shm::monotonic_ns() < reconnector_->due_ns() &&
                  !await_readable(reconnector_->fd(), 0);
    } else if (!is_disconnected_) {
      is_disconnected_ = !connection_.drain();
      may_sleep = channel_.announce_sleep();
      if (may_sleep && channel_.must_ring_for_sleep()) ring();
      may_sleep = may_sleep && !is_disconnected_;
      if (may_sleep && waker_) waker_->wake_at(kNeverNs);
    }
  });
  return error != 0 ? error : may_sleep ? 0 : 1;
}

int Attachment::fd() {
  if (forks_ != forks) {
    if (const int error = restore_service()) return error;
  }
  if (!survives_restarts()) return connection_.fd();
  if (waker_) return waker_->fd();
  const int error = guarded([&] {
    waker_.emplace();
    waker_->follow(connection_.fd());
    if (!is_served()) update_waker();
  });
  if (error != 0) waker_.reset();
  return error != 0 ? error : waker_->fd();
}

agentgpu_name Attachment::find_name(std::string_view text) {
  if (forks_ != forks) detail::checked(restore_service());
  const auto look_up = [&] {
    const NoFork scope;  // A child goes on with the channel's index of names.
    return channel_.find_name(text);
  };
  agentgpu_name name = look_up();
  if (name == 0 && survives_restarts()) {
    reconnect_if_lost();  // Its program may have been loaded since a restart.
    name = look_up();
  }
  if (name != 0) names_given_.set(name);
  return name;
}

const char* Attachment::name_text(agentgpu_name name) const {
  const char* const text = channel_.name_text(name);
  if (*text != '\0') names_given_.set(name);
  return text;
}

void Attachment::hand_over() {
  if (forks_ == forks && survives_restarts() && channel_.has_untaken_inputs()) reconnect_if_lost();
}

}  // namespace agentgpu::client
