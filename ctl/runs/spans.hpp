// The spans of a step: from the times in its record or, while it is under way, from its session.
#pragma once

#include <vector>

#include "ctl/runs/transcript.hpp"

namespace agentgpu::ctl::runs {

std::vector<Span> spans_of_reply(const Record& reply);
std::vector<Span> spans_of_result(const Record& result, Span::Kind kind = Span::kTool);
std::vector<Span> spans_of_end(const Record& end);

// `attempts` is the record of those that have failed. `since_ms` is when the step before it ended, or 0.
std::vector<Span> spans_of_model_call(const SessionView& run, const Record& attempts, int64_t since_ms,
                                      int64_t now_ms);
// `failure` is the record of its last attempt, if one has failed.
std::vector<Span> spans_of_tool_call(const SessionView& call, const std::optional<Record>& failure,
                                     int64_t now_ms, Span::Kind kind = Span::kTool);

// Of a flow's `sleep` or `receive` that is under way.
std::vector<Span> spans_of_wait(Span::Kind kind, int64_t since_ms, int64_t now_ms);
// When the session's timer runs out. None if it has none, or if no date can say when.
std::optional<int64_t> due_date(const SessionView& session, int64_t now_ms);

}  // namespace agentgpu::ctl::runs
