#include "ctl/sessions/orphans.hpp"

#include <vector>

#include "agentgpu/agentgpu_store.hpp"

namespace agentgpu::ctl {

std::set<std::string> orphaned_runs(const std::string& socket) {
  std::set<std::string> runs;
  std::vector<std::string> parts;  // Tool calls and sub-agents.
  for (Listed& orphan : OrphanFinder(socket).list()) {
    if (orphan.key.starts_with("agentgpu/tool/") || orphan.key.starts_with("agentgpu/agent/")) {
      parts.push_back(std::move(orphan.key));
    } else if (orphan.program.starts_with("tool_loop@")) {
      runs.insert(std::move(orphan.key));
    }
  }
  if (parts.empty()) return runs;

  // A part names its run once that has been idle. Until then the run's own session is an orphan too.
  std::vector<StoreRequest> requests;
  requests.reserve(parts.size());
  for (const std::string& key : parts) requests.push_back(store_request(AGENTGPU_GET, key, "run"));
  Store store(socket);
  for (const Answer& answer : store.carry_out(requests)) runs.emplace(data_of(answer));
  return runs;
}

}  // namespace agentgpu::ctl
