#include "ctl/sessions/orphans.hpp"

#include <vector>

#include "agentgpu/agentgpu_store.hpp"

namespace agentgpu::ctl {

std::set<std::string> orphaned_runs(const std::string& socket) {
  std::set<std::string> runs;
  std::vector<StoreRequest> requests;
  const std::vector<Listed> orphans = OrphanFinder(socket).list();
  for (const Listed& orphan : orphans) {
    if (orphan.key.starts_with("agentgpu/tool/") || orphan.key.starts_with("agentgpu/agent/")) {
      // A part names its run once that has been idle. Until then the run's own session is an orphan too.
      requests.push_back(store_request(AGENTGPU_GET, orphan.key, "run"));
    } else if (orphan.program.starts_with("tool_loop@") || orphan.program.starts_with("flow@")) {
      runs.insert(orphan.key);
    } else if (orphan.program == "tool_loop" && !orphan.key.empty()) {
      // A run of the first release, or any client's session.
      requests.push_back(store_request(AGENTGPU_GET, orphan.key, "start"));
    }
  }
  if (requests.empty()) return runs;

  Store store(socket);
  for (const Answer& answer : store.carry_out(requests)) {
    const StoreRequest& request = requests.at(answer.request);
    runs.emplace(name_of(answer) == "run" ? data_of(answer)
                                          : std::string_view(request.key, request.key_bytes));
  }
  return runs;
}

}  // namespace agentgpu::ctl
