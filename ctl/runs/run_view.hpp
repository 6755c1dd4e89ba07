// All that is known of one run or chat, and the words for its steps, for the terminal and the report alike.
#pragma once

#include <string>
#include <vector>

#include "ctl/commands.hpp"
#include "ctl/runs/listed_run.hpp"
#include "ctl/runs/transcript.hpp"

namespace agentgpu::ctl::runs {

struct RunView {
  // The row of its latest turn, but with the usage of all turns and the time when the first began.
  ListedRun summary;
  Transcript transcript;
};

// Also takes the id of a tool call that is under way, or its session's key. Throws if there is no such run.
RunView view_run(const Options& options, const std::string& key);

// "model", the name of a tool or of a flow's step, "signal", "user" or "end".
std::string title_of(const Step& step);
// An end's spans are those of a model call that gave no reply.
inline std::string title_of_spans(const Step& step) {
  return step.kind == Step::kEnd ? "model" : title_of(step);
}
// Such as "failed" or "waiting for approval". Empty if all went well.
std::string outcome_phrase(const Step& step);
// "wait for a shared limit: acme", "failed attempt: overloaded".
std::string span_phrase(const Span& span);
// What else there is to say of a flow's step, such as "until 2026-01-31T09:30:00Z".
std::vector<std::string> remarks_on(const Step& step);
// Empty if it has none to show.
std::string arguments_text(const Step& step);
// "asks for lookup, policy".
std::string calls_phrase(const Step& reply);
// What an operator should know about a state that is not plain. Often empty.
std::string state_advice(const std::string& state);

}  // namespace agentgpu::ctl::runs
