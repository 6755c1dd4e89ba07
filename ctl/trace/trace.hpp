// Recorded runs of agents, as one row for each call of the model.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace agentgpu::ctl::trace {

// A trace is held in memory. This is some ten million calls.
inline constexpr size_t kFileBytesMax = size_t{1} << 30;

struct Call {
  int64_t time_ns = 0;  // When the call ended.
  std::string route;
  std::optional<uint32_t> input_tokens;
  std::optional<uint32_t> output_tokens;
  std::optional<uint32_t> tool_calls;
  size_t line = 0;
};

struct Recording {
  std::string session;
  std::vector<Call> calls;  // By time; never empty.
};

// Needs the columns session, time_s and route. The recordings are sorted by session, and there is at
// least one. Throws with the file, line and cause.
std::vector<Recording> read_csv(const std::string& path);

struct Trace {
  std::vector<Recording> recordings;  // Sorted by session; at least one.
  std::vector<std::string> notes;     // What was skipped and why, a line each, for standard error.
};

// Files and folders of any known format, gzipped or not. Throws with the file, place and cause.
Trace read(const std::vector<std::string>& paths);

}  // namespace agentgpu::ctl::trace
