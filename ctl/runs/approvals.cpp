// `agentgpuctl approvals`: the tool calls that wait for a person.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "ctl/output/printable.hpp"
#include "ctl/output/text.hpp"
#include "ctl/runs/call_index.hpp"
#include "ctl/runs/commands.hpp"
#include "ctl/runs/daemon_link.hpp"
#include "ctl/runs/wording.hpp"

namespace agentgpu::ctl::runs {
namespace {

struct Waiting {
  std::vector<Record> approvals;
  size_t elsewhere = 0;  // Those whose records are not in the daemon's store.
};

// Keeps those for which `is_live` holds of the run's key.
Waiting read_approvals(DaemonLink& link, const std::vector<std::string>& asking,
                       const std::function<bool(const std::string&)>& is_live) {
  std::vector<DaemonLink::Place> places;
  places.reserve(asking.size());
  for (const std::string& key : asking) places.push_back({key, "approval"});
  Waiting waiting;
  std::set<std::string> unread(asking.begin(), asking.end());
  link.read_each(places, [&](size_t at, Record approval) {
    unread.erase(asking[at]);
    approval.erase("schema");
    if (is_live(approval.value("key", ""))) waiting.approvals.push_back(std::move(approval));
  });
  // A call that has just ended has no record either.
  for (const auto& session : link.inspect_all(std::vector(unread.begin(), unread.end())))
    waiting.elsewhere += session && session->state == "asking" ? 1 : 0;
  return waiting;
}

Waiting all_waiting(DaemonLink& link) {
  // A run that has moved on without its process has not yet cancelled its tool calls.
  std::set<std::string> live;
  std::vector<std::string> asking;
  for_each_session(Which::kAll, link.socket(), [&](Listed one) {
    if (!one.key.starts_with(kToolCallPrefix)) {
      if (one.state == "acting") live.insert(std::move(one.key));
    } else if (one.state == "asking") {
      asking.push_back(std::move(one.key));
    }
  });
  std::ranges::sort(asking);
  return read_approvals(link, asking, [&](const std::string& key) { return live.contains(key); });
}

Waiting waiting_in(DaemonLink& link, const std::string& key) {
  return read_approvals(link, asking_calls(link, key), [](const std::string&) { return true; });
}

void print_approvals_json(const Waiting& waiting) {
  Json approvals = Json::array();
  for (const Record& approval : waiting.approvals) {
    Json one = Json::object();
    for (const char* name : {"id", "key", "tool", "arguments"}) one.set(name, Json::of(approval.at(name)));
    approvals.push(std::move(one.set("asked_ms", Json::of(approval.value("at", Record())))));
  }
  Json::object().set("approvals", std::move(approvals)).set("elsewhere", waiting.elsewhere).print();
}

// Nothing is cut or hidden, since this is what the operator approves.
void print_approval(const Record& approval, int64_t now_ms) {
  const auto row = [](std::string_view label, const std::string& value) {
    fmt::print("{:<10} {}\n", label, printable(value, Escape::kAllInvisible));
  };
  row("id", approval.value("id", ""));
  row("run", text_of(approval.at("key")));
  row("tool", approval.value("tool", ""));
  row("arguments", text_of(approval.at("arguments")));
  if (approval.contains("at")) row("waiting", length_phrase(now_ms - approval.value("at", now_ms)));
}

}  // namespace

int list_approvals(const Options& options, const std::optional<std::string>& key) {
  DaemonLink link(options.socket);
  const Waiting waiting = key ? waiting_in(link, *key) : all_waiting(link);
  if (options.json) {
    print_approvals_json(waiting);
    return kDone;
  }
  for (const Record& approval : waiting.approvals) {
    if (&approval != waiting.approvals.data()) fmt::print("\n");
    print_approval(approval, date_ms());
  }
  if (waiting.elsewhere > 0) {
    fmt::print("not shown: {} whose records are not in the daemon's store; see Runtime.approvals()\n",
               counted(waiting.elsewhere, "waiting call"));
  } else if (waiting.approvals.empty()) {
    fmt::print("no call waits for approval{}\n", elsewhere_hint(options));
  }
  return kDone;
}

}  // namespace agentgpu::ctl::runs
