// Steps from the records of messages, which agents and flows store alike.
#pragma once

#include "ctl/runs/transcript.hpp"

namespace agentgpu::ctl::runs {

// A user's message, a reply or a result.
Step message_in(const Record& record);

// Tokens stop at the largest integer, as they do in the table of runs.
void add_use(agentgpu_usage& usage, const Record& use);

// For a call that is under way, and whose `sub_agent` has been looked for.
void complete_under_way(Step& step, DaemonLink& link);

}  // namespace agentgpu::ctl::runs
