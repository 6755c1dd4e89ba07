#include "ctl/runs/run_view.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "ctl/output/text.hpp"
#include "ctl/runs/call_index.hpp"
#include "ctl/runs/wording.hpp"
#include "program/suggest.hpp"

namespace agentgpu::ctl::runs {
namespace {

// The records say how it stands, since they were read last and their reason is whole.
void update_from(const Transcript& transcript, DaemonLink& link, ListedRun& summary) {
  RunRow& row = summary.row;
  row.key = transcript.key;
  row.agent = transcript.agent;
  row.labels = transcript.labels;
  row.usage = transcript.usage;
  row.is_estimated = transcript.is_estimated;
  if (transcript.is_under_way) {
    row.ending = row.reason = "";
    if (summary.state != "ended") return;
    const std::optional<SessionView> session = link.inspect(row.key);
    summary.state = session ? RunLister(link).state_of(row.key, *session) : "starting";
  } else if (!transcript.steps.empty() && transcript.steps.back().kind == Step::kEnd) {
    if (summary.state != "ended") row.ended_ms = date_ms();
    summary.state = "ended";
    row.ending = transcript.steps.back().outcome;
    row.reason = transcript.steps.back().text;
  }
}

std::optional<RunView> find_run(DaemonLink& link, const std::string& key) {
  const std::vector<ListedRun> turns = RunLister(link).page({.key = key}, 0);
  std::optional<Transcript> transcript = read_transcript(link, key);
  if (turns.empty() && !transcript) return std::nullopt;

  ListedRun summary = turns.empty() ? ListedRun{{}, "ended"} : turns.front();
  summary.row.began_ms = turns.empty() ? date_ms() : turns.back().row.began_ms;
  if (turns.empty()) summary.row.ended_ms = summary.row.began_ms;
  if (transcript && transcript->gap.empty()) {
    update_from(*transcript, link, summary);
    return RunView{std::move(summary), std::move(*transcript)};
  }
  summary.row.key = key;
  for (size_t at = 1; at < turns.size(); ++at) add_to(summary.row.usage, turns[at].row.usage);
  Transcript none{.key = key,
                  .agent = summary.row.agent,
                  .gap = "its messages are gone: only a run with a key of its own keeps them"};
  return RunView{std::move(summary), std::move(transcript).value_or(std::move(none))};
}

}  // namespace

RunView view_run(const Options& options, const std::string& key) {
  DaemonLink link(options.socket);
  const bool is_of_call = !call_id_in(key).empty();
  std::optional<RunView> found = is_of_call ? std::nullopt : find_run(link, key);
  if (!found) {
    if (const auto origin = CallIndex(options.socket).find(is_of_call ? key : tool_call_key(key)))
      found = find_run(link, origin->key);
  }
  if (found) return std::move(*found);
  throw std::runtime_error(fmt::format(
      "no run has the key {}{}", program::quote(key),
      link.inspect(key) ? " in the daemon's store, but see `agentgpuctl session`" : elsewhere_hint(options)));
}

std::string title_of(const Step& step) {
  if (step.call) return step.call->tool;
  if (step.kind == Step::kResult) return "tool";
  if (step.kind == Step::kSignal) return "signal";
  return step.kind == Step::kUser ? "user" : step.kind == Step::kReply ? "model" : "end";
}

std::string outcome_phrase(const Step& step) {
  static const std::map<std::string_view, const char*> under_way{
      {"asking", "waiting for approval"},      {"backing_off", "waiting to retry"},
      {"no_process", "waiting for a process"}, {"queueing", "waiting for a limit"},
      {"reserving", "waiting for a limit"},    {"thinking", "running"},
      {"receiving", "waiting for a signal"}};
  if (step.kind == Step::kSignal) return "not received";
  if (step.run && step.run->ending != "done") return step.run->ending;
  if (const auto found = under_way.find(step.outcome); found != under_way.end() && !step.session.empty())
    return found->second;
  if (step.session.empty() && (step.outcome == "finished" || step.outcome == "succeeded")) return "";
  return step.outcome;
}

std::string span_phrase(const Span& span) {
  constexpr std::array kPhrases{
      "model call",     "tool call",        "wait for approval",   "wait for a shared limit",
      "failed attempt", "stopped attempt",  "wait before a retry", "further attempts and waits",
      "sleep",          "wait for a signal"};
  if (span.kind == Span::kMore && !span.text.empty()) return span.text;
  return fmt::format("{}{}{}", kPhrases.at(span.kind), span.text.empty() ? "" : ": ", span.text);
}

std::vector<std::string> remarks_on(const Step& step) {
  std::vector<std::string> remarks;
  if (!step.edits.empty()) remarks.push_back("edited to " + text_of(step.edits));
  if (step.due_ms) remarks.push_back("until " + date_phrase(*step.due_ms));
  if (step.is_abandoned) remarks.emplace_back("no longer awaited");
  if (step.run && call_id_in(step.run->key).empty()) remarks.push_back("run " + Json(step.run->key).text());
  if (step.run && !step.run->reason.empty()) remarks.push_back(step.run->reason);
  return remarks;
}

std::string arguments_text(const Step& step) {
  if (step.kind == Step::kSignal) return text_of({{"name", step.signal}});
  if (!step.call || (step.kind == Step::kReply && step.call->arguments.empty())) return "";
  return text_of(step.call->arguments);
}

std::string calls_phrase(const Step& reply) {
  constexpr size_t kNamesMax = 4;
  constexpr size_t kToolBytesMax = 64;
  if (reply.calls.size() > kNamesMax) return "asks for " + counted(reply.calls.size(), "tool call");
  std::string text;
  for (const Call& call : reply.calls)
    text += (text.empty() ? "asks for " : ", ") + preview_of(call.tool, kToolBytesMax);
  return text;
}

std::string state_advice(const std::string& state) {
  if (state == "orphaned")
    return "nobody carries it out; it goes on when a process serves or recovers its agent";
  return state == "lost" ? "the daemon no longer has its session; Runtime.forget() frees the key" : "";
}

}  // namespace agentgpu::ctl::runs
