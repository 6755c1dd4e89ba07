#include "ctl/runs/flow_log.hpp"

#include <algorithm>
#include <iterator>
#include <set>
#include <vector>

#include "ctl/runs/messages.hpp"
#include "ctl/runs/spans.hpp"

namespace agentgpu::ctl::runs {
namespace {

Step::Kind kind_of_call(const Record& kind) {
  return kind == "model"     ? Step::kReply
         : kind == "sleep"   ? Step::kSleep
         : kind == "receive" ? Step::kReceive
                             : Step::kResult;
}

Span::Kind own_span_of(const Step& step) {
  return step.kind == Step::kReply     ? Span::kModel
         : step.kind == Step::kSleep   ? Span::kSleep
         : step.kind == Step::kReceive ? Span::kReceive
                                       : Span::kTool;
}

bool counts_as_tool_call(const Step& step) {
  return step.kind == Step::kResult && !step.is_internal && step.outcome != "not_run";
}

void take_reply(Step& step, const Record& record) {
  Step reply = message_in(record);
  step.outcome = std::move(reply.outcome);
  step.usage = reply.usage;
  step.calls = std::move(reply.calls);
  // A step with `usage` may return what is no text. Its value is then all that there is to show.
  if (!reply.text.empty() || !step.calls.empty()) step.text = std::move(reply.text);
}

// Its record has the words for a tool's outcome, which don't suit a wait.
void end_wait(Step& step) {
  if (step.outcome == "not_run") step.outcome = "cancelled";
  if (step.kind == Step::kSleep || step.outcome != "succeeded") step.text.clear();
}

}  // namespace

void FlowLog::read_ended_turn(int64_t turn, int64_t last) {
  while (length_ < last) add_record(stored_.take(numbered("step", length_ + 1)), turn);
}

void FlowLog::read_turn_under_way(int64_t turn) {
  while (const auto record = stored_.find(numbered("step", length_ + 1))) add_record(*record, turn);

  std::vector<int64_t> numbers;
  std::vector<std::string> keys;
  for (const auto& [number, entry] : open_) {
    numbers.push_back(number);
    keys.push_back(tool_call_key(entry.id));
  }
  const auto sessions = link_.inspect_all(keys);
  if (std::ranges::any_of(sessions, [](const auto& session) { return !session; })) add_late_results();
  for (size_t at = 0; at < numbers.size(); ++at) {
    if (const auto found = open_.find(numbers[at]); found != open_.end())
      show_under_way(numbers[at], found->second, sessions[at]);
  }
}

void FlowLog::add_record(const Record& record, int64_t turn) {
  ++length_;
  if (record.contains("call")) return add_call(record, turn);
  if (record.contains("of")) return add_result(record);
  if (const auto found = places_.find(record.value("dropped", int64_t{0})); found != places_.end())
    run_.steps[found->second].is_abandoned = true;
}

void FlowLog::add_call(const Record& call, int64_t turn) {
  const Entry entry{run_.steps.size(), call.at("at").get<int64_t>(), call.at("id").get<std::string>(),
                    call.at("kind") == "run"};
  const Call made{call.at("call").get<std::string>(), call.value("tool_call", entry.id),
                  call.at("arguments")};
  Step step{.kind = kind_of_call(call.at("kind")),
            .turn = turn,
            .number = length_,
            .outcome = "unknown",
            .call = made,
            .is_internal = call.at("kind") == "internal"};
  if (call.contains("in")) step.inside = call.at("in").at(0).get<int64_t>();
  run_.steps.push_back(std::move(step));
  places_[length_] = entry.place;
  open_.emplace(length_, entry);
}

void FlowLog::add_result(const Record& result) {
  const auto call = open_.extract(result.at("of").get<int64_t>());
  if (!call) throw std::invalid_argument("it is the result of no call");
  Step& step = run_.steps[call.mapped().place];
  step.text = result.at("text").get<std::string>();
  step.outcome = result.at("outcome").get<std::string>();
  step.is_abandoned = result.contains("abandoned");
  if (step.is_wait()) end_wait(step);
  step.spans = spans_of_result(result, own_span_of(step));
  if (result.contains("answered_by")) step.answered_by = result.value("answered_by", "");
  if (result.contains("edits")) step.edits = result.at("edits");
  if (const auto run = result.find("run"); run != result.end() && run->is_object())
    step.run = {run->value("key", ""), run->value("ending", ""), run->value("reason", "")};

  if (result.contains("reply")) {
    take_reply(step, result.at("reply"));
    ++run_.usage.steps;
  } else if (step.kind == Step::kReply) {
    step.kind = Step::kResult;  // As Python shows a model call that gave no reply.
  } else if (counts_as_tool_call(step)) {
    ++run_.usage.tool_calls;
  }
  add_nested(call.mapped(), false);
}

// A call's session is closed once its result is stored, which may have been since the records were read.
void FlowLog::add_late_results() {
  constexpr int64_t kBatch = 256;
  for (int64_t read = length_, found = kBatch; found == kBatch && !open_.empty(); read += kBatch) {
    std::vector<DaemonLink::Place> places;
    places.reserve(kBatch);
    for (int64_t ahead = 1; ahead <= kBatch; ++ahead)
      places.push_back({run_.key, numbered("step", read + ahead)});
    std::vector<Record> results;
    found = 0;
    link_.read_each(places, [&](size_t, Record record) {
      ++found;
      if (open_.contains(record.value("of", int64_t{0}))) results.push_back(std::move(record));
    });
    for (const Record& result : results) add_result(result);
  }
}

void FlowLog::show_under_way(int64_t number, const Entry& entry, const std::optional<SessionView>& session) {
  Step& step = run_.steps[entry.place];
  const int64_t now_ms = date_ms();
  step.session = tool_call_key(entry.id);
  if (step.is_wait()) {  // One without a limit has no session.
    const bool is_due = session && session->is_final;
    step.outcome = is_due && !session->is_owned ? "no_process"
                   : step.kind == Step::kSleep  ? "sleeping"
                                                : "receiving";
    step.spans = spans_of_wait(own_span_of(step), entry.at_ms, now_ms);
    if (session && !is_due) step.due_ms = due_date(*session, now_ms);
    return;
  }
  step.outcome = "not_started";
  if (!session) return;
  step.outcome = session->state == "running" && !session->is_owned ? "no_process" : session->state;
  step.spans =
      spans_of_tool_call(*session, stored_.find(numbered("failure", number)), now_ms, own_span_of(step));
  if (counts_as_tool_call(step)) ++run_.usage.tool_calls;
  add_nested(entry, true);
  complete_under_way(step, link_);
}

void FlowLog::add_nested(const Entry& entry, bool may_be_under_way) {
  if (!entry.is_run) return;
  if (auto nested = read_nested_(sub_agent_key(entry.id), may_be_under_way))
    run_.steps[entry.place].sub_agent = std::make_shared<Transcript>(std::move(*nested));
}

void FlowLog::add_signals(int64_t turn) {
  std::vector<Step> signals;
  std::set<std::string> ids;
  for (int64_t number = 1; const auto signal = stored_.find(numbered("message", number)); ++number) {
    if (signal->contains("id") && !ids.insert(signal->value("id", "")).second) continue;
    if (stored_.find(numbered("taken", number)).value_or(Record()) == true) continue;
    signals.push_back({.kind = Step::kSignal,
                       .turn = turn,
                       .text = signal->at("text").get<std::string>(),
                       .signal = signal->value("signal", "message")});
  }
  run_.steps.insert(run_.steps.end() - (run_.is_under_way || run_.steps.empty() ? 0 : 1),
                    std::make_move_iterator(signals.begin()), std::make_move_iterator(signals.end()));
}

// Without recursion, since steps can be inside each other to any depth.
void FlowLog::arrange() {
  std::vector<Step> steps = std::exchange(run_.steps, {});
  std::vector<std::vector<size_t>> inner(steps.size());
  std::vector<size_t> stack;
  for (size_t at = steps.size(); at-- > 0;) {
    const auto outer = places_.find(steps[at].inside);
    (outer != places_.end() && outer->second < at ? inner[outer->second] : stack).push_back(at);
  }
  run_.steps.reserve(steps.size());
  while (!stack.empty()) {
    const size_t at = stack.back();
    stack.pop_back();
    Step& step = steps[at];
    const bool is_shown = !step.is_internal || step.outcome != "succeeded";
    for (const size_t one : inner[at]) {
      steps[one].inside = is_shown ? step.number : step.inside;
      steps[one].depth = step.depth + (is_shown ? 1 : 0);
      stack.push_back(one);
    }
    if (is_shown) run_.steps.push_back(std::move(step));
  }
}

}  // namespace agentgpu::ctl::runs
