// What `plan` and `replay` both take: where the events come from, and what counts as a cohort.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace agentgpu::ctl::plan {

inline constexpr uint32_t kAsRecorded = 0;  // In place of a number of sessions.
inline constexpr uint32_t kPrimarySessions = 100'000;
inline constexpr int64_t kDurationNs = 60'000'000'000;

inline constexpr uint32_t kSessionsMax = 1'000'000'000;
inline constexpr uint32_t kMinBatchMax = 1'000'000'000;
inline constexpr uint64_t kEventsMax = 100'000'000;  // Of 16 bytes each, and as much again to sort them.
inline constexpr uint32_t kRoutesMax = 100'000;      // The solver keeps over a kilobyte for each.

struct LoadOptions {
  std::vector<std::string> files;
  bool primary = false;                // In place of files.
  std::optional<int64_t> duration_ns;  // Of a generated load; else `kDurationNs`.
  uint64_t seed = 1;
  std::string group = "route";    // Or "class".
  std::string program;            // If not empty, its compiled routes are the groups.
  std::vector<std::string> maps;  // Each is "ROUTE=STATE/EVENT", in that program.
};

struct Setting {
  uint32_t sessions = kAsRecorded;   // C
  uint32_t min_batch = 256;          // K
  int64_t deadline_ns = 50'000'000;  // δ
};

// Each combination is a `Setting`.
struct Sweep {
  static constexpr size_t kSettingsMax = 1000;

  std::vector<uint32_t> sessions{Setting().sessions};
  std::vector<uint32_t> min_batch{Setting().min_batch};
  std::vector<int64_t> deadline_ns{Setting().deadline_ns};

  [[nodiscard]] size_t size() const { return sessions.size() * min_batch.size() * deadline_ns.size(); }
};

}  // namespace agentgpu::ctl::plan
