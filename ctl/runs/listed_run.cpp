#include "ctl/runs/listed_run.hpp"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>

#include "ctl/runs/call_index.hpp"
#include "ctl/runs/filter.hpp"
#include "ctl/runs/wording.hpp"
#include "ctl/sessions/orphans.hpp"

namespace agentgpu::ctl::runs {
namespace {

// A run that has had no session for this long will get none.
constexpr int64_t kStartingMs = 10'000;

RunRow decoded(RunRow row) {
  row.agent = with_nuls(std::move(row.agent));
  row.reason = with_nuls(std::move(row.reason));
  for (auto& label : row.labels)
    label = {with_nuls(std::move(label.first)), with_nuls(std::move(label.second))};
  return row;
}

}  // namespace

Json ListedRun::json() const {
  const bool has_ended = !row.ending.empty();
  Json object = Json::object();
  object.set("key", row.key).set("turn", row.turn).set("agent", row.agent).set("state", state);
  object.set("ending", has_ended ? Json(row.ending) : Json(nullptr)).set("reason", row.reason);
  object.set("usage", usage_json(row.usage, row.is_estimated)).set("labels", labels_json(row.labels));
  object.set("began_ms", row.began_ms).set("ended_ms", has_ended ? Json(row.ended_ms) : Json(nullptr));
  return object.set("nested", row.is_nested).set("cursor", cursor_after(row));
}

std::vector<ListedRun> RunLister::page(const RunFilter& filter, int64_t limit) {
  std::vector<RunRow> rows = list_runs(link_.store(), filter, limit);
  std::vector<std::string> under_way;
  for (const RunRow& row : rows) {
    if (row.ending.empty()) under_way.push_back(row.key);
  }
  const auto sessions = link_.inspect_all(under_way);
  auto session = sessions.begin();
  std::vector<ListedRun> listed;
  for (RunRow& row : rows) {
    if (!row.ending.empty()) {
      listed.push_back({decoded(std::move(row)), "ended"});
    } else if (const auto& seen = *session++; seen && !seen->is_lock()) {
      std::string state = state_of(row.key, *seen);
      listed.push_back({decoded(std::move(row)), std::move(state)});
    } else {
      listed.push_back(without_session(std::move(row)));
    }
  }
  return listed;
}

std::string RunLister::state_of(const std::string& key, const SessionView& session) {
  if (session.is_owned) {
    const std::string& state = session.state;
    const bool waits = session.is_idle || state == "reserving" || state == "backing_off" ||
                       state == "listening" || (state == "acting" && !asking_calls(link_, key).empty());
    return waits ? "waiting" : "running";
  }
  if (!orphaned_) orphaned_ = orphaned_runs(link_.socket());
  return orphaned_->contains(key) ? "orphaned" : "waiting";
}

// It may just have ended.
ListedRun RunLister::without_session(RunRow row) {
  const RunFilter same{.key = row.key, .since_ms = row.began_ms, .until_ms = row.began_ms + 1};
  for (RunRow& again : list_runs(link_.store(), same, 0)) {
    if (again.id == row.id && !again.ending.empty()) return {decoded(std::move(again)), "ended"};
  }
  const bool is_young = date_ms() - row.began_ms < kStartingMs;
  return {decoded(std::move(row)), is_young ? "starting" : "lost"};
}

void add_to(agentgpu_usage& total, const agentgpu_usage& usage) {
  for (const auto count : {&agentgpu_usage::steps, &agentgpu_usage::tool_calls, &agentgpu_usage::input_tokens,
                           &agentgpu_usage::output_tokens})
    total.*count += std::min(usage.*count, INT64_MAX - total.*count);
  total.cost += usage.cost;
}

std::string with_nuls(std::string text) {
  boost::replace_all(text, "\xC0\x80", std::string(1, '\0'));
  return text;
}

}  // namespace agentgpu::ctl::runs
