#include "store/run_query.hpp"

#include <algorithm>

#include "shm/protocol.hpp"

namespace agentgpu::store {
namespace {

std::string with_nul(std::string_view text) { return std::string(text) + '\0'; }

std::string answer_of(const RunRow& row) {
  const shm::RunHead head{row.id,   row.turn.value_or(0), row.began_ms, row.ended_ms.value_or(0), row.flags,
                          row.usage};
  return std::string(shm::as_body(head)) + with_nul(row.agent) + with_nul(row.ending) + with_nul(row.reason) +
         row.labels;
}

// The tokens and the cost of a nested run are in its caller's too. Its steps and tool calls are not.
shm::RunSum sum_of(const RunRow& row) {
  shm::RunSum sum{1, row.ending.empty() ? 1 : 0, row.flags & shm::run_flag::kEstimated, row.usage, {}};
  if ((row.flags & shm::run_flag::kNested) != 0) {
    sum.nested = row.usage;
    sum.usage = {row.usage.steps, row.usage.tool_calls, 0, 0, 0};
  }
  return sum;
}

}  // namespace

RunQuery::RunQuery(Id space, shm::Operation kind, std::string_view key, std::string_view name,
                   std::string_view data, int64_t number)
    : space_(space),
      key_(key),
      filter_(shm::Unpacker(data).take<shm::RunFilter>()),
      label_(name),
      candidate_(filter_.until_ms == 0
                     ? kLastPosition
                     : Position{filter_.until_ms, std::max<int64_t>(filter_.until_id, 1) - 1}),
      wanted_(kind == shm::Operation::kListRuns && number > 0 ? number : INT64_MAX) {
  std::string_view texts = shm::texts_after<shm::RunFilter>(data);
  agent_ = shm::take_text(texts);
  ending_ = shm::take_text(texts);
  labels_ = texts;
  if (kind == shm::Operation::kSumRuns) grouping_ = static_cast<shm::Grouping>(number);

  if (!key_.empty()) terms_.push_back(key_term(key_));
  if (filter_.is_under_way != 0) terms_.push_back(under_way_term());
  if (terms_.empty() || !texts.empty() || !agent_.empty() || !ending_.empty())
    std::ranges::copy(terms_for(agent_, ending_, labels_), std::back_inserter(terms_));
}

bool RunQuery::advance(Store& store, const std::function<bool()>& is_full, const Answer& answer) {
  std::map<std::string, shm::RunSum> sums;
  agreeing_ = 0;  // The candidate may have gone since.
  // A full frame gives each list a look all the same, or a filter of many terms might never get past a row.
  for (size_t steps = 0; wanted_ > 0 && (steps < terms_.size() || !is_full()); ++steps) {
    const std::optional<RunRow> row = step(store);
    if (!row || !matches(*row)) continue;
    --wanted_;
    if (grouping_) {
      shm::add_to(sums[group_of(*row)], sum_of(*row));
    } else {
      answer(shm::Finding::kRun, {row->key, answer_of(*row)});
    }
  }
  for (const auto& [group, sum] : sums)
    answer(shm::Finding::kRunSum, {{}, std::string(shm::as_body(sum)) + group});
  return wanted_ == 0;
}

std::optional<RunRow> RunQuery::step(Store& store) {
  store.note_rows(1);
  const std::optional<Position> found = seek(store.reading(), space_, terms_[next_term_], candidate_);
  next_term_ = (next_term_ + 1) % terms_.size();
  if (!found || found->began_ms < filter_.since_ms) {
    wanted_ = 0;
    return std::nullopt;
  }
  agreeing_ = found == candidate_ ? agreeing_ + 1 : 1;
  candidate_ = *found;
  if (agreeing_ < terms_.size()) return std::nullopt;
  agreeing_ = 0;
  --candidate_.id;
  store.note_rows(1);
  return RunRow::read(store.reading(), found->id);
}

// Two terms may have the same hash.
bool RunQuery::matches(const RunRow& row) const {
  const auto allows = [](const std::string& wanted, const std::string& text) {
    return wanted.empty() || wanted == text;
  };
  const auto has = [labels = shm::labels_in(labels_.empty() ? std::string_view() : row.labels)](
                       const shm::Label& label) { return std::ranges::count(labels, label) > 0; };
  return allows(key_, row.key) && allows(agent_, row.agent) && allows(ending_, row.ending) &&
         (filter_.is_under_way == 0 || row.ending.empty()) &&
         std::ranges::all_of(shm::labels_in(labels_), has);
}

// As it follows a `shm::RunSum`.
std::string RunQuery::group_of(const RunRow& row) const {
  if (grouping_ == shm::Grouping::kAgent) return with_nul(row.agent);
  if (grouping_ == shm::Grouping::kEnding) return row.ending.empty() ? "" : with_nul(row.ending);
  for (const auto& [name, value] : shm::labels_in(row.labels)) {
    if (name == label_) return with_nul(value);
  }
  return "";
}

}  // namespace agentgpu::store
