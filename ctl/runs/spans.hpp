// The spans of a step: from the times in its record or, while it is under way, from its session.
#pragma once

#include <vector>

#include "ctl/runs/transcript.hpp"

namespace agentgpu::ctl::runs {

std::vector<Span> spans_of_reply(const Record& reply);
std::vector<Span> spans_of_result(const Record& result);
std::vector<Span> spans_of_end(const Record& end);

// `attempts` is the record of those that have failed. `since_ms` is when the step before it ended, or 0.
std::vector<Span> spans_of_model_call(const SessionView& run, const Record& attempts, int64_t since_ms,
                                      int64_t now_ms);
// `failure` is the record of its last attempt, if one has failed.
std::vector<Span> spans_of_tool_call(const SessionView& call, const std::optional<Record>& failure,
                                     int64_t now_ms);

}  // namespace agentgpu::ctl::runs
