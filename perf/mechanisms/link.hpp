// A runtime and the client's end of its rings, in one process. The engine is resident, or launched for each
// round.
#pragma once

#include <array>
#include <future>
#include <thread>

#include "agentgpu/agentgpu.hpp"
#include "client/channel.hpp"
#include "core/runtime.hpp"
#include "program/compile.hpp"

namespace agentgpu::mechanisms {

class Link {
 public:
  Link(std::unique_ptr<device::Backend> backend, uint32_t sessions, const std::string& source)
      : runtime_(std::move(backend),
                 {.engine = {.sessions_max = sessions, .park_after_ns = device::kNever}}) {
    runtime_.load(space_, program::compile(source, "study.toml"), {});
    runtime_.attach(space_, 1, segments_);
    // While this stands, a launch makes one round and leaves.
    runtime_.engine().request_stop(true);
  }
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() { runtime_.engine().request_stop(true); }

  Name name(std::string_view text) { return channel_.find_name(text); }
  [[nodiscard]] uint32_t launches() const { return launches_; }

  void become_resident() {
    runtime_.engine().request_stop(false);
    resident_ = std::async(std::launch::async, [this] { launch(); });
  }

  void leave() {
    runtime_.engine().request_stop(true);
    resident_.get();
  }

  // Returns once `visit` has seen each input's decision.
  template <typename Visit>
  void exchange(std::span<const Input> inputs, Visit visit) {
    for (size_t unanswered = inputs.size(); unanswered > 0;) {
      if (!inputs.empty()) inputs = inputs.subspan(channel_.submit(inputs));
      const size_t count = channel_.poll(decisions_);
      for (const Decision& decision : std::span(decisions_).first(count)) visit(decision);
      unanswered -= count;
      if (count == 0) resident_.valid() ? await_resident() : launch_one_round();
    }
  }

 private:
  void launch() {
    device::NoObserver watcher;
    runtime_.run(watcher);
  }

  void launch_one_round() {
    const uint64_t& rounds = runtime_.counters().front().totals[shm::kRounds];
    const uint64_t before = rounds;
    launch();
    ++launches_;
    if (rounds > before + 1) throw std::logic_error("a launch made more than one round");
  }

  void await_resident() {
    constexpr uint32_t kYieldPeriod = 1 << 10;
    if (++empty_polls_ % kYieldPeriod != 0) return;
    std::this_thread::yield();  // The engine may be on our core.
    if (resident_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return;
    resident_.get();
    throw std::logic_error("the resident engine left unasked");
  }

  shm::PerShard<shm::Segment> segments_{1};
  core::Runtime runtime_;
  core::Space space_ = runtime_.space("");
  client::Channel channel_{segments_, runtime_.catalog(space_)};
  std::array<Decision, 64> decisions_{};
  uint32_t launches_ = 0;
  uint32_t empty_polls_ = 0;
  std::future<void> resident_;  // Last, since it waits for the thread.
};

}  // namespace agentgpu::mechanisms
