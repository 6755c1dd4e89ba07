#pragma once

#include <string_view>

namespace agentgpu::test {

// Answers each `add` with the running total, and rings once if opened with `ring_ms`.
inline constexpr std::string_view kCounter = R"(
name = "counter"
start = "counting"
deadline = "ring_ms"
vars = { total = 0, ring_ms = 9_000_000_000_000_000 }
events = { add = ["a", "b", "c", "d", "e", "f", "g", "h"], finish = [] }
states.counting = { call = "report", args = { total = "total" } }
states.rung = { call = "ring" }
states.done = { final = true, args = { total = "total" } }

[[rules]]
on = "add"
set = { total = "total + event.a + event.b + event.c + event.d + event.e + event.f + event.g + event.h" }
goto = "counting"

[[rules]]
on = "finish"
goto = "done"

[[rules]]
on = "deadline"
goto = "rung"
)";

// Issues a call every millisecond, `last` times.
inline constexpr std::string_view kTicker = R"(
name = "ticker"
start = "ticking"
vars = { ticks = 0, last = 1000 }
events = { poke = [] }
states.done = { final = true, args = { ticks = "ticks" } }

[states.ticking]
call = "tick"
args = { ticks = "ticks" }
timeout = 1
rules = [{ when = "ticks == last", goto = "done" }, { on = "timeout", set = { ticks = "ticks + 1" }, goto = "ticking" }]
)";

}  // namespace agentgpu::test
