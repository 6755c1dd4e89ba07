// Lists and sums the store's table of runs, for C++. agentgpu_store.h describes the requests behind this.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "agentgpu/agentgpu_store.hpp"

namespace agentgpu {

using Labels = std::vector<std::pair<std::string, std::string>>;

// What is empty or 0 selects any run.
struct RunFilter {
  std::string key = {};
  std::string agent = {};
  std::string ending = {};
  Labels labels = {};
  int64_t since_ms = 0;
  // For the next page, set these two to the last row's `began_ms` and `id`.
  int64_t until_ms = 0;
  int64_t until_id = 0;
  bool is_under_way = false;
};

// A run, or one turn of a chat. Its `ending` is empty while it is under way.
struct RunRow {
  int64_t id = 0;
  int64_t turn = 0;
  int64_t began_ms = 0;
  int64_t ended_ms = 0;
  std::string key;
  std::string agent;
  std::string ending;
  std::string reason;
  Labels labels;
  agentgpu_usage usage{};
  bool is_estimated = false;
  bool is_nested = false;
};

struct RunSum {
  std::optional<std::string> group;  // None for the runs without that label, or without an ending.
  int64_t runs = 0;
  int64_t under_way = 0;
  agentgpu_usage usage{};
  agentgpu_usage nested{};
  bool is_estimated = false;
};

namespace detail {

inline std::string data_of(const RunFilter& filter) {
  const agentgpu_run_filter head{filter.since_ms, filter.until_ms, filter.until_id,
                                 filter.is_under_way ? 1 : 0};
  std::string data(reinterpret_cast<const char*>(&head), sizeof head);
  const auto add = [&data](const std::string& text) {
    if (text.find('\0') != std::string::npos)
      throw Error(AGENTGPU_ERROR_INVALID, "a filter's texts must not contain a NUL");
    data.append(text).push_back('\0');
  };
  add(filter.agent);
  add(filter.ending);
  for (const auto& [name, value] : filter.labels) {
    add(name);
    add(value);
  }
  return data;
}

template <typename Head>
Head take_head(std::string_view& data) {
  Head head{};
  data.remove_prefix(data.copy(reinterpret_cast<char*>(&head), sizeof head));
  return head;
}

inline std::string take_text(std::string_view& data) {
  std::string text(data.substr(0, data.find('\0')));
  data.remove_prefix(std::min(text.size() + 1, data.size()));
  return text;
}

}  // namespace detail

// These two read the answers to requests that you submit yourself.
inline RunRow run_row_of(const Answer& answer) {
  std::string_view data = data_of(answer);
  const auto head = detail::take_head<agentgpu_run_row>(data);
  RunRow row{.id = head.id,
             .turn = head.turn,
             .began_ms = head.began_ms,
             .ended_ms = head.ended_ms,
             .key = std::string(name_of(answer)),
             .agent = detail::take_text(data),
             .ending = detail::take_text(data),
             .reason = detail::take_text(data),
             .labels = {},
             .usage = head.usage,
             .is_estimated = (head.flags & AGENTGPU_ESTIMATED) != 0,
             .is_nested = (head.flags & AGENTGPU_NESTED) != 0};
  while (!data.empty()) {
    std::string name = detail::take_text(data);
    row.labels.emplace_back(std::move(name), detail::take_text(data));
  }
  return row;
}

inline RunSum run_sum_of(const Answer& answer) {
  std::string_view data = data_of(answer);
  const auto head = detail::take_head<agentgpu_run_sum>(data);
  return {.group = data.empty() ? std::nullopt : std::optional(detail::take_text(data)),
          .runs = head.runs,
          .under_way = head.under_way,
          .usage = head.usage,
          .nested = head.nested,
          .is_estimated = (head.flags & AGENTGPU_ESTIMATED) != 0};
}

// Newest first. A `limit` of 0 lists all.
inline std::vector<RunRow> list_runs(Store& store, const RunFilter& filter, int64_t limit) {
  const std::string data = detail::data_of(filter);
  std::vector<RunRow> rows;
  for (const Answer& answer :
       store.carry_out(std::array{store_request(AGENTGPU_LIST_RUNS, filter.key, {}, data, limit)}))
    rows.push_back(run_row_of(answer));
  return rows;
}

// `by` is AGENTGPU_BY_AGENT, AGENTGPU_BY_ENDING or AGENTGPU_BY_LABEL. The groups are in no order.
inline std::vector<RunSum> sum_runs(Store& store, const RunFilter& filter, int by,
                                    std::string_view label = {}) {
  const std::string data = detail::data_of(filter);
  std::vector<RunSum> sums;
  for (const Answer& answer :
       store.carry_out(std::array{store_request(AGENTGPU_SUM_RUNS, filter.key, label, data, by)}))
    sums.push_back(run_sum_of(answer));
  return sums;
}

}  // namespace agentgpu
