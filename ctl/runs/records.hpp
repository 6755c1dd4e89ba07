// The keys, names and JSON that the Python package stores. See docs/reference/store-format.md.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace agentgpu::ctl::runs {

// Sorted, since an object that keeps its order takes quadratic time to read.
using Record = nlohmann::json;

// Python reads no deeper. Copying and printing a value take stack for each level.
inline constexpr int kNestingMax = 1000;

// A call's id follows each.
inline constexpr std::string_view kToolCallPrefix = "agentgpu/tool/";
inline constexpr std::string_view kSubAgentPrefix = "agentgpu/agent/";

inline std::string tool_call_key(std::string_view id) { return std::string(kToolCallPrefix).append(id); }
inline std::string sub_agent_key(std::string_view id) { return std::string(kSubAgentPrefix).append(id); }
inline std::string numbered(std::string_view name, int64_t number) {
  return std::string(name) + ' ' + std::to_string(number);
}

// Empty for any key but a tool call's or a sub-agent's.
std::string_view call_id_in(std::string_view key);
// Of a reply's tool call. `run` is the number of the run's session, which format 1 used.
std::string call_id_of(const Record& reply, uint64_t run, size_t index);

// Python writes some things that JSON, or this parser, lacks. Each becomes text: half of a surrogate pair,
// NaN, the infinities, and an integer beyond 64 bits. Throws `Record::exception` for what is no JSON.
Record parse_record(std::string_view data);
// For what a user typed, which must come through unchanged. Throws `std::invalid_argument` with the cause.
Record parse_exactly(std::string_view text, int nesting_max = kNestingMax);

// On one line, with a space after each comma and colon.
std::string text_of(const Record& value);

}  // namespace agentgpu::ctl::runs
