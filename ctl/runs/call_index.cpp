#include "ctl/runs/call_index.hpp"

#include <set>

#include "ctl/output/json.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/programs/program_name.hpp"
#include "ctl/runs/daemon_link.hpp"

namespace agentgpu::ctl::runs {
namespace {

void find_asking(DaemonLink& link, const std::string& key, std::set<std::string>& visited,
                 std::vector<std::string>& asking) {
  const std::optional<SessionView> session = link.inspect(key);
  if (!session || session->state != "acting" || !visited.insert(key).second) return;
  const std::optional<Record> reply = link.read(key, numbered("reply", session->var("steps")));
  for (size_t index = 0; reply && index < reply->at("tool_calls").size(); ++index) {
    const std::string id = call_id_of(*reply, session->run, index);
    const std::optional<SessionView> call = link.inspect(tool_call_key(id));
    if (call && call->state == "asking") asking.push_back(tool_call_key(id));
    if (call && call->state == "running") find_asking(link, sub_agent_key(id), visited, asking);
  }
}

}  // namespace

std::vector<std::string> asking_calls(DaemonLink& link, const std::string& key) {
  std::set<std::string> visited;
  std::vector<std::string> asking;
  find_asking(link, key, visited, asking);
  return asking;
}

std::string CallOrigin::phrase() const {
  return printable(tool + ", of the run " + Json(key).text(), Escape::kAllInvisible);
}

std::optional<CallOrigin> CallIndex::find(std::string_view session_key) {
  if (call_id_in(session_key).empty()) return std::nullopt;
  if (!std::exchange(has_read_, true)) read();
  std::optional<CallOrigin> origin;
  // Damaged records could form a circle.
  for (size_t left = by_id_.size(); left > 0; --left) {
    const auto found = by_id_.find(std::string(call_id_in(session_key)));
    if (found == by_id_.end()) break;
    origin = CallOrigin{origin ? origin->tool : found->second.tool, found->second.key};
    session_key = found->second.key;
  }
  return origin;
}

void CallIndex::read() {
  constexpr size_t kRunsAtOnce = 1024;
  std::vector<std::string> keys;
  // A run that has ended without its process still has its calls.
  for_each_session(Which::kAll, socket_, [&](Listed one) {
    if (covers("tool_loop", one.program) && !one.key.empty() && (one.state == "acting" || one.is_final))
      keys.push_back(std::move(one.key));
  });
  DaemonLink link(socket_);
  for (size_t first = 0; first < keys.size(); first += kRunsAtOnce) {
    const std::span some = std::span(keys).subspan(first, std::min(kRunsAtOnce, keys.size() - first));
    const auto sessions = link.inspect_all(some);
    std::vector<DaemonLink::Place> places;
    places.reserve(some.size());
    for (size_t at = 0; at < some.size(); ++at)
      places.push_back({some[at], numbered("reply", sessions[at] ? sessions[at]->var("steps") : 0)});
    link.read_each(places, [&](size_t at, const Record& reply) {
      if (!sessions[at] || !reply.contains("tool_calls")) return;
      size_t index = 0;
      for (const Record& call : reply.at("tool_calls"))
        by_id_[call_id_of(reply, sessions[at]->run, index++)] = {call.at(0).get<std::string>(), some[at]};
    });
  }
}

}  // namespace agentgpu::ctl::runs
