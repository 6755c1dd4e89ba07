// `agentgpuctl send`: JSON Lines to a daemon.
#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <system_error>

#include "ctl/commands.hpp"
#include "ctl/jsonl/link.hpp"
#include "ctl/output/text.hpp"
#include "shm/limits.hpp"

namespace agentgpu::ctl {
namespace {

using namespace std::chrono_literals;

class DaemonTransport final : public Transport {
 public:
  explicit DaemonTransport(const std::string& socket) : client_(socket) {}

  Name find_name(const std::string& text) override { return agentgpu_find_name(client_.get(), text.c_str()); }
  std::string_view name_text(Name name) override { return client_.text(name); }

  Decision exchange(const Input& input, const OnNotice& on_notice) override {
    client_.submit(input);
    while (true) {
      std::optional<Decision> decision = client_.wait(1ms);
      if (!decision) decision = flush_and_wait(1h);
      if (!decision) continue;
      if ((decision->flags & AGENTGPU_NOTICE) == 0) return *decision;
      on_notice(*decision);
    }
  }

  void pass_time(int64_t duration_ms, const OnNotice& on_notice) override {
    const auto start = std::chrono::steady_clock::now();
    const std::chrono::milliseconds duration(duration_ms);
    for (auto left = duration; left > 0ms;) {
      if (const auto notice = flush_and_wait(std::min<std::chrono::milliseconds>(left, 1h)))
        on_notice(*notice);
      left =
          duration - std::chrono::floor<std::chrono::milliseconds>(std::chrono::steady_clock::now() - start);
    }
    take_notices(on_notice);
  }

  void await_input(const OnNotice& on_notice) override {
    std::array<pollfd, 2> watched{{{STDIN_FILENO, POLLIN, 0}, {client_.fd(), POLLIN, 0}}};
    while (watched[0].revents == 0) {
      take_notices(on_notice);
      flush_output();
      const int timeout_ms = client_.arm() ? -1 : 0;
      if (poll(watched.data(), watched.size(), timeout_ms) < 0 && errno != EINTR) {
        throw std::system_error(errno, std::generic_category(), "poll");
      }
    }
  }

 private:
  std::optional<Decision> flush_and_wait(std::chrono::milliseconds timeout) {
    flush_output();
    return client_.wait(timeout);
  }

  // One batch only: timers may fire faster than they can be printed.
  void take_notices(const OnNotice& on_notice) {
    for (const Decision& notice : client_.poll(notices_)) on_notice(notice);
  }

  Client client_;
  std::vector<Decision> notices_ = std::vector<Decision>(limits::kDecisionSlots);
};

}  // namespace

int run_send(const Options& options) {
  DaemonTransport link(options.socket);
  return drive(link);
}

}  // namespace agentgpu::ctl
