// A scenario as inputs, each with the decision that it must get.
#pragma once

#include <array>
#include <boost/container/static_vector.hpp>
#include <cstdint>
#include <string_view>
#include <vector>

#include "agentgpu/agentgpu.hpp"
#include "ctl/demo/scenario.hpp"

namespace agentgpu::ctl::demo {

// The final states of tool_loop.
inline constexpr std::array<std::string_view, 13> kEndings{
    "done",        "cancelled",      "failed",       "refused",           "cut_off",
    "looping",     "too_many_tools", "out_of_steps", "out_of_tool_calls", "out_of_tokens",
    "out_of_cost", "out_of_time",    "out_of_budget"};

using Values = boost::container::static_vector<Value, 6>;

// The fields mean what they do in a `Decision`.
struct Expected {
  uint32_t call = 0;
  uint16_t count = 0;
  uint16_t flags = 0;
  Name state = 0;
  Name effect = 0;
  uint8_t status = AGENTGPU_APPLIED;
  Values values;
};

struct Step {
  [[nodiscard]] bool is_timer() const { return expected.status == AGENTGPU_TIMER; }

  // The event to send, unless this is the open or a timer.
  Name event = 0;
  uint32_t call = 0;
  uint32_t index = 0;
  Values fields;

  Expected expected;
};

struct Script {
  Name program = 0;
  std::vector<Value> vars;
  std::vector<Step> steps;  // The first is the open, and the last one ends the session.
};

// The daemon is asked only for the numbers of names. The decisions come from tool_loop's rules, stated again
// in plain C++.
std::vector<Script> write_scripts(const std::vector<Scenario>& scenarios, const std::string& socket);

}  // namespace agentgpu::ctl::demo
