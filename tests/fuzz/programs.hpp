// The program that the fuzz targets run.
#pragma once

#include <string_view>

namespace agentgpu::fuzz {

// Has a call for its owner, a fan-out for a queue, wide args, both timers and a result.
inline constexpr std::string_view kSurvey = R"toml(
name = "survey"
start = "planning"
deadline = "limit"
vars = { judges = 3, yes = 0, limit = 90_000 }
events = { plan = ["judges"], verdict = ["approved", "weight"], stop = [] }
states.done = { final = true, args = { yes = "yes", took = "age" } }
rules = [{ on = "deadline", goto = "done" }, { on = "stop", goto = "done" }]

[states.planning]
call = "think"
args = { wide = "limit << 20" }
rules = [{ on = "plan", set = { judges = "event.judges" }, goto = "asking" }]

[states.asking]
call = "judge"
queue = "panel"
count = "judges"
args = { so_far = "yes" }
timeout = "100 + random(50)"

[[states.asking.rules]]
on = "verdict"
set = { yes = "yes + (event.approved != 0 ? max(1, event.weight % 7) : -index)" }

[[states.asking.rules]]
when = "pending == 0 && !(yes / 2 >= judges)"
goto = "done"

[[states.asking.rules]]
on = "timeout"
goto = "asking"
)toml";

}  // namespace agentgpu::fuzz
