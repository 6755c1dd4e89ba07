// Recorded runs of agents, as one row for each call of the model. docs/gpu/traces.md has the formats and
// rules.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace agentgpu::ctl::trace {

struct Call {
  int64_t time_ns = 0;  // When the call ended.
  std::string route;
  std::optional<uint32_t> input_tokens;
  std::optional<uint32_t> output_tokens;
  std::optional<uint32_t> tool_calls;
  size_t line = 0;  // In its CSV; 0 for the other formats.
};

struct Recording {
  std::string session;
  std::vector<Call> calls;  // By time; never empty.
};

struct Trace {
  std::vector<Recording> recordings;  // Sorted by session; at least one.
  std::vector<std::string> notes;     // What was skipped and why, a line each, for standard error.
};

// Files and folders of any known format, gzipped or not; "-" is standard input. Names and notes hold no
// control characters but line feeds. Throws with the file, place and cause.
Trace read(const std::vector<std::string>& paths);

using CallVisitor = std::function<void(const std::string& session, Call call)>;

// The same calls in the same order, in a fraction of the memory. No call is visited before every file is
// accepted. Returns the notes.
std::vector<std::string> for_each_call(const std::vector<std::string>& paths, const CallVisitor& visit);

}  // namespace agentgpu::ctl::trace
