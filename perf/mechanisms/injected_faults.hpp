// Mechanisms that fail on purpose, to show that each failure is caught and costs only its own rows.
#pragma once

#include <unistd.h>

#include <csignal>

#include "perf/mechanisms/cpu_core.hpp"

namespace agentgpu::mechanisms {

// It has no fault in the first setting.
class Planted final : public CpuCore {
 public:
  using Fault = void (*)(Strip& last);

  Planted(const Task& task, Fault fault)
      : CpuCore(task), fault_(task.setting().epochs == kEpochsMax ? nullptr : fault) {}

  void run() override {
    CpuCore::run();
    if (fault_ != nullptr) fault_(sessions_.back());
  }

 private:
  Fault fault_;
};

// They run only when named.
inline std::vector<Entry> planted_entries() {
  const auto plant = [](const char* name, Planted::Fault fault) {
    return Entry{name, "cpu", Predicate::kAllSessions,
                 [fault](const Task& task) { return std::make_unique<Planted>(task, fault); }};
  };
  return {plant("planted_state", [](Strip& last) { ++last.cost[Strip::kSessions - 1]; }),
          plant("planted_decision", [](Strip& last) { last.path[0] ^= 4; }),
          plant("planted_crash", [](Strip&) { std::raise(SIGKILL); }),
          plant("planted_hang", [](Strip&) { pause(); }),
          // As if the whole study's time had run out.
          plant("planted_sigterm", [](Strip&) {
            kill(getppid(), SIGTERM);
            pause();
          })};
}

}  // namespace agentgpu::mechanisms
