// The data of the store's operations on runs, and of their answers. agentgpu_store.h has the same for C.
//
// Each is a struct and then texts, which end with a NUL. Labels are texts too: a name, its value, and so on.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "shm/limits.hpp"
#include "shm/store_protocol.hpp"

namespace agentgpu::shm {

namespace run_flag {
inline constexpr uint64_t kEstimated = 1;
inline constexpr uint64_t kNested = 2;
}  // namespace run_flag

struct RunUsage {
  int64_t steps;
  int64_t tool_calls;
  int64_t input_tokens;
  int64_t output_tokens;
  double cost;
};

// The labels follow.
struct RunStart {
  int64_t turn;
};

// The reason follows, unless there is none.
struct RunEnd {
  int64_t turn;
  uint64_t flags;
  RunUsage usage;
};

// The agent, the ending and the labels follow.
struct RunFilter {
  int64_t since_ms;
  int64_t until_ms;
  int64_t until_id;
  int64_t is_under_way;
};

// The agent, the ending, the reason and the labels follow.
struct RunHead {
  int64_t id;
  int64_t turn;
  int64_t began_ms;
  int64_t ended_ms;
  uint64_t flags;
  RunUsage usage;
};

enum class Grouping : uint8_t { kAgent, kEnding, kLabel };

// The group's text follows, unless these are the runs that have none.
struct RunSum {
  int64_t runs;
  int64_t under_way;
  uint64_t flags;
  RunUsage usage;
  RunUsage nested;
};

inline void add_to(RunUsage& sum, const RunUsage& more) {
  for (const auto count :
       {&RunUsage::steps, &RunUsage::tool_calls, &RunUsage::input_tokens, &RunUsage::output_tokens}) {
    if (__builtin_add_overflow(sum.*count, more.*count, &(sum.*count))) sum.*count = INT64_MAX;
  }
  sum.cost += more.cost;
}

inline void add_to(RunSum& sum, const RunSum& more) {
  sum.runs += more.runs;
  sum.under_way += more.under_way;
  sum.flags |= more.flags;
  add_to(sum.usage, more.usage);
  add_to(sum.nested, more.nested);
}

// Removes the first text, and returns it without its NUL.
inline std::string_view take_text(std::string_view& texts) {
  const std::string_view text = texts.substr(0, texts.find('\0'));
  texts.remove_prefix(std::min(text.size() + 1, texts.size()));
  return text;
}

using Label = std::pair<std::string_view, std::string_view>;

inline std::vector<Label> labels_in(std::string_view texts) {
  std::vector<Label> labels;
  while (!texts.empty()) {
    const std::string_view name = take_text(texts);
    labels.emplace_back(name, take_text(texts));
  }
  return labels;
}

template <typename Head>
std::string_view texts_after(std::string_view data) {
  return data.substr(std::min(sizeof(Head), data.size()));
}

inline const char* problem_with_labels(std::string_view texts) {
  static_assert(limits::kLabels == 32 && limits::kLabelBytes == 800, "the messages name the limits");
  const auto count = std::ranges::count(texts, '\0');
  if (count % 2 != 0 || (!texts.empty() && texts.back() != '\0'))
    return "labels are names and values in turn, and each ends with a NUL";
  if (count / 2 > limits::kLabels) return "there are at most 32 labels";
  while (!texts.empty()) {
    if (take_text(texts).size() > limits::kLabelBytes) return "a label's name or value has at most 800 bytes";
  }
  return nullptr;
}

inline const char* problem_with_run_start(std::string_view data) {
  if (data.empty()) return nullptr;
  if (data.size() < sizeof(RunStart)) return "a run begins with an agentgpu_run_start, or with no data";
  if (Unpacker(data).take<RunStart>().turn < 0) return "a turn is at least 0";
  return problem_with_labels(texts_after<RunStart>(data));
}

inline const char* problem_with_run_end(std::string_view ending, std::string_view data) {
  static_assert(limits::kReasonBytes == 1000, "the message names the limit");
  if (data.size() < sizeof(RunEnd)) return "a run ends with an agentgpu_run_end";
  if (take_text(ending).empty()) return "a run's ending must not be empty";
  const RunUsage usage = Unpacker(data).take<RunEnd>().usage;
  const bool has_counts = (usage.steps | usage.tool_calls | usage.input_tokens | usage.output_tokens) >= 0;
  if (!has_counts || !(usage.cost >= 0)) return "a run's usage is at least 0";
  std::string_view texts = texts_after<RunEnd>(data);
  const bool fits = take_text(texts).size() <= limits::kReasonBytes && texts.empty();
  return fits ? nullptr : "a run's reason is one text of at most 1,000 bytes";
}

inline const char* problem_with_run_filter(std::string_view data) {
  if (data.empty()) return nullptr;
  if (data.size() < sizeof(RunFilter)) return "runs are selected by an agentgpu_run_filter, or by no data";
  std::string_view texts = texts_after<RunFilter>(data);
  if (take_text(texts).size() > limits::kKeyBytes || take_text(texts).size() > limits::kKeyBytes)
    return "an agent or an ending has at most 200 bytes";
  return problem_with_labels(texts);
}

// What the library and the daemon both check of an operation on runs. Null if there is no problem.
inline const char* problem_with_run_data(Operation operation, std::string_view name, std::string_view data,
                                         int64_t number) {
  switch (operation) {
    case Operation::kBeginRun: return problem_with_run_start(data);
    case Operation::kEndRun: return problem_with_run_end(name, data);
    case Operation::kSumRuns:
      if (number > static_cast<int64_t>(Grouping::kLabel)) return "runs are summed by agent, ending or label";
      [[fallthrough]];
    case Operation::kListRuns: return problem_with_run_filter(data);
    default: return nullptr;
  }
}

}  // namespace agentgpu::shm
