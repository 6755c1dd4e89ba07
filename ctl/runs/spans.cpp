#include "ctl/runs/spans.hpp"

#include <algorithm>
#include <array>

#include "ctl/output/text.hpp"
#include "ctl/runs/wording.hpp"

namespace agentgpu::ctl::runs {
namespace {

constexpr std::array kSpanNames{"model",   "tool",    "approval", "limit", "failed",
                                "stopped", "backoff", "more",     "sleep", "receive"};
constexpr int64_t kLastDateMs = 253'402'300'799'000;  // The end of the year 9999.

int64_t date_in(const Record& number) { return std::clamp(number.get<int64_t>(), int64_t{0}, kLastDateMs); }

// The date may have been set back meanwhile.
void add_span(std::vector<Span>& spans, Span span) {
  if (!spans.empty()) {
    const Span last = spans.back();
    if (last.kind == Span::kFailed && span.from_ms > last.to_ms)
      spans.push_back({Span::kBackoff, last.to_ms, span.from_ms});
    span.from_ms = std::max(span.from_ms, last.to_ms);
  }
  span.to_ms = std::max(span.to_ms, span.from_ms);
  spans.push_back(std::move(span));
}

std::vector<Span> earlier_spans(const Record& record) {
  std::vector<Span> spans;
  const Record earlier = record.value("earlier", Record::array());
  if (record.contains("asked")) {
    const Record& answered = earlier.empty() ? record.at("times").at(0) : earlier.at(0).at(1);
    add_span(spans, {Span::kApproval, date_in(record.at("asked")), date_in(answered)});
  }
  for (const Record& one : earlier) {
    const Record& kind = one.at(0);
    add_span(spans, {kind == "wait"      ? Span::kLimit
                     : kind == "failed"  ? Span::kFailed
                     : kind == "stopped" ? Span::kStopped
                                         : Span::kMore,
                     date_in(one.at(1)), date_in(one.at(2)), one.at(3).get<std::string>()});
  }
  return spans;
}

std::vector<Span> with_last_attempt(const Record& record, Span::Kind kind, std::string text = {}) {
  std::vector<Span> spans = earlier_spans(record);
  if (const auto times = record.find("times"); times != record.end())
    add_span(spans, {kind, date_in(times->at(0)), date_in(times->at(1)), std::move(text)});
  return spans;
}

// An attempt's timeout starts with it. Without one, it is taken to have begun at `earliest_ms`.
int64_t attempt_start(const SessionView& session, std::string_view timeout, int64_t earliest_ms,
                      int64_t now_ms) {
  const int64_t length = session.var(timeout);
  if (session.timeout_in_ms < 0 || length > kLastDateMs || length < session.timeout_in_ms) return earliest_ms;
  return std::max(earliest_ms, now_ms - (length - session.timeout_in_ms));
}

}  // namespace

const char* Span::name() const { return kSpanNames.at(kind); }

std::vector<Span> spans_of_reply(const Record& reply) { return with_last_attempt(reply, Span::kModel); }

std::vector<Span> spans_of_result(const Record& result, Span::Kind kind) {
  const std::string outcome = result.value("outcome", "");
  const bool has_run = outcome != "denied" && outcome != "unanswered" && outcome != "not_run";
  const bool is_wait = kind == Span::kSleep || kind == Span::kReceive;
  return has_run || is_wait ? with_last_attempt(result, kind) : earlier_spans(result);
}

std::vector<Span> spans_of_end(const Record& end) { return earlier_spans(end); }

std::vector<Span> spans_of_model_call(const SessionView& run, const Record& attempts, int64_t since_ms,
                                      int64_t now_ms) {
  std::vector<Span> spans = earlier_spans(attempts);
  since_ms = spans.empty() ? std::max(since_ms, now_ms - run.age_ms) : spans.back().to_ms;
  const bool is_thinking = run.state == "thinking";
  const int64_t began_ms = is_thinking ? attempt_start(run, "model_timeout_ms", since_ms, now_ms) : now_ms;
  if (!is_thinking)
    add_span(spans, {run.state == "backing_off" ? Span::kBackoff : Span::kLimit, since_ms, now_ms, "", true});
  if (is_thinking && run.is_owned) add_span(spans, {Span::kModel, began_ms, now_ms, "", true});
  return spans;
}

std::vector<Span> spans_of_tool_call(const SessionView& call, const std::optional<Record>& failure,
                                     int64_t now_ms, Span::Kind kind) {
  constexpr size_t kCauseBytesMax = 500;
  std::vector<Span> spans;
  if (failure)
    spans = with_last_attempt(*failure, Span::kFailed,
                              std::string(first_bytes(failure->value("text", ""), kCauseBytesMax)));
  const int64_t since_ms = spans.empty() ? now_ms - call.age_ms : spans.back().to_ms;
  if (call.state == "asking") add_span(spans, {Span::kApproval, since_ms, now_ms, "", true});
  if (call.state == "backing_off") add_span(spans, {Span::kBackoff, since_ms, now_ms, "", true});
  if (call.state == "reserving") add_span(spans, {Span::kLimit, since_ms, now_ms, "", true});
  if (call.state == "running" && call.is_owned) {
    const int64_t began_ms = attempt_start(call, "timeout_ms", since_ms, now_ms);
    if (spans.empty() && call.var("needs_approval") != 0)
      add_span(spans, {Span::kApproval, since_ms, began_ms});
    add_span(spans, {kind, began_ms, now_ms, "", true});
  }
  return spans;
}

std::vector<Span> spans_of_wait(Span::Kind kind, int64_t since_ms, int64_t now_ms) {
  return {{kind, std::min(std::max(since_ms, int64_t{0}), now_ms), now_ms, "", true}};
}

std::optional<int64_t> due_date(const SessionView& session, int64_t now_ms) {
  if (session.timeout_in_ms < 0 || session.timeout_in_ms > kLastDateMs - now_ms) return std::nullopt;
  return now_ms + session.timeout_in_ms;
}

}  // namespace agentgpu::ctl::runs
