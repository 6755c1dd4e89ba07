#include "ctl/runs/call_index.hpp"

#include <set>

#include "ctl/output/json.hpp"
#include "ctl/output/printable.hpp"
#include "ctl/programs/program_name.hpp"
#include "ctl/runs/daemon_link.hpp"

namespace agentgpu::ctl::runs {
namespace {

constexpr size_t kRunsAtOnce = 1024;

// Of the calls that may wait for approval, or lead to one that does.
std::vector<std::string> listed_ids(DaemonLink& link, const std::string& key, const SessionView& session) {
  std::vector<std::string> ids;
  if (covers("flow", session.program)) {
    if (const std::optional<Record> open = link.read(key, "open")) ids = open->value("ids", ids);
  } else if (const std::optional<Record> reply = link.read(key, numbered("reply", session.var("steps")))) {
    for (size_t index = 0; index < reply->at("tool_calls").size(); ++index)
      ids.push_back(call_id_of(*reply, session.run, index));
  }
  return ids;
}

void find_asking(DaemonLink& link, const std::string& key, std::set<std::string>& visited,
                 std::vector<std::string>& asking) {
  const std::optional<SessionView> session = link.inspect(key);
  if (!session || session->state != "acting" || !visited.insert(key).second) return;
  for (const std::string& id : listed_ids(link, key, *session)) {
    const std::optional<SessionView> call = link.inspect(tool_call_key(id));
    if (call && call->state == "asking") asking.push_back(tool_call_key(id));
    if (call && call->state == "running") find_asking(link, sub_agent_key(id), visited, asking);
  }
}

// The id of a flow's call is a token, a dash and the number of its record. Each process that takes the flow
// up has a token of its own.
std::string token_in(const std::string& id) { return id.substr(0, id.rfind('-')); }
std::string record_name_in(const std::string& id) { return "step " + id.substr(id.rfind('-') + 1); }

// The key of the flow for each token that is in its first call, in its latest, or in one that it has listed.
std::unordered_map<std::string, std::string> tokens_of(DaemonLink& link, std::span<const std::string> keys) {
  std::unordered_map<std::string, std::string> flows;
  for (size_t first = 0; first < keys.size(); first += kRunsAtOnce) {
    const std::span some = keys.subspan(first, std::min(kRunsAtOnce, keys.size() - first));
    const auto sessions = link.inspect_all(some);
    std::vector<DaemonLink::Place> places;
    for (size_t at = 0; at < some.size(); ++at) {
      places.push_back({some[at], "step 1"});
      places.push_back({some[at], "open"});
      const int64_t latest = sessions[at].value_or(SessionView()).var("admitted");
      if (latest > 1) places.push_back({some[at], numbered("step", latest)});
    }
    link.read_each(places, [&](size_t at, const Record& record) {
      for (const std::string& id : record.value("ids", std::vector{record.value("id", "")}))
        flows[token_in(id)] = places[at].key;
    });
  }
  return flows;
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
  std::vector<std::string> agents;
  std::vector<std::string> flows;
  std::vector<std::string> ids;
  for_each_session(Which::kAll, socket_, [&](const Listed& one) {
    if (one.key.starts_with(kToolCallPrefix)) ids.emplace_back(call_id_in(one.key));
    // A run that has ended without its process still has its calls.
    if (one.key.empty() || (one.state != "acting" && !one.is_final)) return;
    if (covers("tool_loop", one.program)) agents.push_back(one.key);
    if (covers("flow", one.program)) flows.push_back(one.key);
  });
  DaemonLink link(socket_);
  read_agents(link, agents);
  std::erase_if(ids, [this](const std::string& id) { return by_id_.contains(id); });
  if (!flows.empty() && !ids.empty()) read_flows(link, flows, ids);
}

void CallIndex::read_agents(DaemonLink& link, std::span<const std::string> keys) {
  for (size_t first = 0; first < keys.size(); first += kRunsAtOnce) {
    const std::span some = keys.subspan(first, std::min(kRunsAtOnce, keys.size() - first));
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

// A whole log may be long, so each call's record is read from the flow that its token points to.
void CallIndex::read_flows(DaemonLink& link, std::span<const std::string> keys,
                           std::span<const std::string> ids) {
  const std::unordered_map<std::string, std::string> flows = tokens_of(link, keys);
  std::vector<DaemonLink::Place> calls;
  std::vector<DaemonLink::Place> unknown;
  for (const std::string& id : ids) {
    if (const auto flow = flows.find(token_in(id)); flow != flows.end()) {
      calls.push_back({flow->second, record_name_in(id)});
    } else {
      unknown.push_back({tool_call_key(id), "run"});  // A call names its run once that has been idle.
    }
  }
  link.read_each_text(unknown, [&](size_t at, std::string_view run) {
    calls.push_back({std::string(run), record_name_in(unknown[at].key)});
  });
  link.read_each(calls, [&](size_t at, const Record& call) {
    if (call.contains("call")) by_id_[call.value("id", "")] = {call.value("call", ""), calls[at].key};
  });
}

}  // namespace agentgpu::ctl::runs
