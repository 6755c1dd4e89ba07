// What a worker has measured and where it is, in memory that outlives it. It starts as zeros.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "perf/mechanisms/workload.hpp"

namespace agentgpu::mechanisms {

// The goal's is the first, so that a study that is cut short has it.
inline constexpr auto kSettings = [] {
  std::array<Setting, 9> settings{};
  auto next = settings.begin();
  for (const uint32_t sessions : {256U, 2048U, 16'384U}) {
    for (const uint32_t epochs : {32U, 8U, 2U}) *next++ = {sessions, epochs};
  }
  return settings;
}();
inline constexpr size_t kGoalSetting = 0;
// The least work that needs several blocks.
inline constexpr size_t kSmallSetting = 5;

inline constexpr uint32_t kTrialsMax = 99;
inline constexpr size_t kEntriesMax = 32;

// Of an even number, the upper one.
inline int64_t median(std::vector<int64_t> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

// One mechanism in one setting.
struct Row {
  [[nodiscard]] std::vector<int64_t> trials_ns() const {
    return {medians_ns.begin(), medians_ns.begin() + trials};
  }

  uint32_t trials;
  uint32_t runs;
  uint32_t launches;
  std::array<int64_t, kTrialsMax> medians_ns;
};

struct Record {
  enum class Status { kActive, kSkipped, kFailed };

  [[nodiscard]] bool is_active() const { return status == Status::kActive; }
  [[nodiscard]] bool has_failed() const { return status == Status::kFailed; }

  // Only the first cause is kept.
  void drop(Status why, std::string_view text) {
    if (!is_active()) return;
    text.copy(cause.data(), cause.size() - 1);
    status = why;
  }

  Status status;
  std::array<char, 512> cause;
  std::array<Row, kSettings.size()> rows;
};

// While a worker lives, the supervisor reads only `steps`.
struct Results {
  uint32_t steps;    // Counts up, so that the supervisor can detect a hang.
  uint32_t setting;  // Those before it are complete.
  uint32_t entry;    // The mechanism that is running, which has failed if the worker ends now.
  std::array<Record, kEntriesMax> records;
};

}  // namespace agentgpu::mechanisms
