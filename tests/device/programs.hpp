// Programs for the tests of queues and restarts.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

namespace agentgpu::test {

// Has the queue `pool` do `copies` jobs, and reports the sum of their values. A negative one is ignored.
inline constexpr std::string_view kJobs = R"(
name = "jobs"
start = "working"
vars = { copies = 1, sum = 0, limit_ms = 9_000_000_000_000_000 }
events = { done = ["value"], again = [] }
states.resting = { call = "report", args = { sum = "sum" } }
states.late = { call = "complain" }
rules = [{ on = "again", goto = "working" }]

[states.working]
call = "work"
queue = "pool"
count = "copies"
timeout = "limit_ms"
args = { sum = "sum" }
rules = [
  { on = "done", when = "event.value >= 0", set = { sum = "sum + event.value" } },
  { when = "pending == 0", goto = "resting" },
  { on = "timeout", goto = "late" },
]
)";

// Waits 1,000 ms for an approval. Either event would count in any state, if it were applied.
inline constexpr std::string_view kApproval = R"(
name = "approval"
start = "asking"
vars = { approvals = 0, timeouts = 0 }
events = { approve = [] }
states.asking = { call = "ask", timeout = 1000 }
states.approved = { call = "go_on" }
states.expired = { call = "give_up" }
rules = [
  { on = "approve", set = { approvals = "approvals + 1" }, goto = "approved" },
  { on = "timeout", set = { timeouts = "timeouts + 1" }, goto = "expired" },
]
)";

// After `wait_ms`, asks its owner for two things, which it may hold for 100 ms. Then it counts nudges.
inline constexpr std::string_view kPatient = R"(
name = "patient"
start = "waiting"
deadline = "ring_ms"
vars = { wait_ms = 5, patience_ms = 100, ring_ms = 9_000_000_000_000_000, nudges = 0 }
events = { done = [], nudge = ["by"] }
rules = [{ on = "deadline", goto = "rung" }]
states.waiting = { timeout = "wait_ms", rules = [{ on = "timeout", goto = "asking" }] }
states.rung = {}

[states.asking]
call = "ask"
count = 2
args = { nudges = "nudges" }
timeout = "patience_ms"
timeout_from = "delivery"
rules = [{ on = "done" }, { on = "timeout", goto = "late" }]

[states.late]
report = { nudges = "nudges", at_ms = "age" }
rules = [{ on = "nudge", when = "event.by", set = { nudges = "nudges + event.by" } }]
)";

// Its result tells its version. The versions also differ in their vars, and in the order of their names.
inline std::string errand(int version) {
  return fmt::format(R"(
name = "errand"
start = "waiting"
vars = {{ {1} number = 0 }}
events = {{ {2} finish = [] }}
states.waiting = {{ call = "wait", rules = [{{ on = "finish", goto = "done" }}] }}
states.done = {{ final = true, args = {{ version = {0}, number = "number" }} }}
)",
                     version, version == 1 ? "" : "x = 7, y = 8, z = 9,", version == 1 ? "" : "nudge = [],");
}

}  // namespace agentgpu::test
