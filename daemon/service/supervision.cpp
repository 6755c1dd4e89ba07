#include "daemon/service/supervision.hpp"

#include <fmt/core.h>
#include <pthread.h>

#include <algorithm>

#include "daemon/log.hpp"
#include "daemon/service/service_manager.hpp"
#include "daemon/ticker.hpp"
#include "program/suggest.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::daemon {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::microseconds kExtension = 30s;
constexpr std::chrono::hours kStartMax{1};  // Work that goes on for longer is an endless loop.
constexpr int64_t kFreshNs = 4 * shm::kHeartbeatPeriodNs;

// A quarter of the watchdog's timeout, since a notification or two may be late on a busy machine.
std::chrono::microseconds notify_period() {
  return std::clamp<std::chrono::microseconds>(service_manager::watchdog_timeout().value_or(4s) / 4, 1ms, 1s);
}

int64_t time_on(clockid_t clock) {
  timespec time{};
  ::clock_gettime(clock, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

void extend_while_working(clockid_t worker, std::chrono::microseconds period, std::future<void> done) {
  // After a GPU's failure the service is not starting, in systemd's eyes, and its watchdog is running.
  const std::string message = fmt::format("EXTEND_TIMEOUT_USEC={}\nWATCHDOG=1", kExtension.count());
  const auto end = std::chrono::steady_clock::now() + kStartMax;
  int64_t worked_ns = -1;
  do {
    const int64_t before_ns = std::exchange(worked_ns, time_on(worker));
    if (worked_ns != before_ns) service_manager::notify(message);
  } while (done.wait_for(period) == std::future_status::timeout && std::chrono::steady_clock::now() < end);
}

}  // namespace

void announce(std::string_view state, std::string_view status) {
  service_manager::notify(
      fmt::format("{}{}STATUS={}", state, state.empty() ? "" : "\n", program::escape(status.substr(0, 500))));
}

StartTimeoutExtender::StartTimeoutExtender() {
  clockid_t clock = 0;
  ::pthread_getcpuclockid(::pthread_self(), &clock);
  thread_ = std::thread(extend_while_working, clock, notify_period(), done_.get_future());
}

StartTimeoutExtender::~StartTimeoutExtender() {
  done_.set_value();
  thread_.join();
}

void feed_watchdog(Server& server, const shm::StatusPage& page) {
  if (!service_manager::watchdog_timeout()) return;
  const auto ticker = std::make_shared<Ticker>(notify_period());
  server.watch(ticker->fd(), [ticker, &page, was_fresh = true]() mutable {
    if (!ticker->take()) return;
    // Relaxed: the number guards no other memory.
    const int64_t age_ns = shm::monotonic_ns() - shm::load(page.heartbeat_ns, std::memory_order_relaxed);
    const bool is_fresh = age_ns <= kFreshNs;
    if (is_fresh) service_manager::notify("WATCHDOG=1");
    if (is_fresh == std::exchange(was_fresh, is_fresh)) return;
    log(Level::kWarning, is_fresh ? "the engine's heartbeat is back"
                                  : "the engine's heartbeat has stopped, so the watchdog is no longer fed");
  });
}

}  // namespace agentgpu::daemon
