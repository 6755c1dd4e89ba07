// Whether some process carries out every run that needs one.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "agentgpu/agentgpu.hpp"
#include "ctl/doctor/checks.hpp"
#include "ctl/output/text.hpp"
#include "ctl/sessions/orphans.hpp"

namespace agentgpu::ctl::doctor {

Finding check_runs(const DaemonFacts& facts) try {
  // Connecting gives this user a namespace, so it is avoided where it can be.
  const auto has_runs = [](const shm::Snapshot::Version& version) {
    const bool is_of_runs = version.program.starts_with("tool_loop") || version.program.starts_with("flow@");
    return is_of_runs && version.running + version.finals > 0;
  };
  if (facts.status && std::ranges::none_of(facts.status->versions, has_runs))
    return {"runs", Grade::kOk, "none is under way"};

  std::set<std::string> orphaned = orphaned_runs(facts.socket);
  if (!orphaned.empty()) {
    std::this_thread::sleep_for(std::chrono::seconds(1));  // They may be changing hands.
    const std::set<std::string> later = orphaned_runs(facts.socket);
    std::erase_if(orphaned, [&](const std::string& key) { return !later.contains(key); });
  }
  if (orphaned.empty()) return {"runs", Grade::kOk, "none in this user's namespace lacks a process"};
  return {
      "runs", Grade::kWarning,
      fmt::format("nobody carries out {}, such as {}", counted(orphaned.size(), "run"), *orphaned.begin()),
      "start a process that serves their agents or flows; `agentgpuctl runs` shows them as orphaned"};
} catch (const Error& error) {
  return {"runs", Grade::kNote, fmt::format("they can't be listed: {}", error.what()),
          "see the other findings, and run this again"};
}

}  // namespace agentgpu::ctl::doctor
