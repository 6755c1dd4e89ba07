// Shows amounts on the status page. An amount takes a row when it steps, and keeps it until it is idle and
// another needs one. For one lane.
#pragma once

#include "device/sharing/views.hpp"

namespace agentgpu::device {

template <typename Team>
class AmountRows {
 public:
  AGENTGPU_LANE explicit AmountRows(const Shard& shard)
      : shard_(shard), counts_(*shard.census_counts), table_(shard.counters->amounts) {}

  AGENTGPU_LANE void show(const Amount& amount) const {
    const bool is_gone = has_ended(amount.session());
    if (amount.links().row == 0 && !is_gone) take_row(amount);
    if (amount.links().row == 0) return;
    Row& row = table_.rows[amount.links().row - 1];
    Team::poke(row.spent, amount[amount_var::kSpent]);
    Team::poke(row.held, amount[amount_var::kHeld]);
    Team::poke(row.holders, amount[amount_var::kHolders]);
    Team::poke(row.waiting, amount[amount_var::kWaiting]);
    if (is_gone) {
      counts_.shown_amounts[amount.links().row - 1] = 0;
      Team::poke(row.checksum, uint64_t{0});
    }
    // Pairs with the acquire in `StatusWriter::show_amounts`.
    Team::release(table_.edition, ++counts_.amounts_edition);
  }

 private:
  using Row = shm::AmountTable::Row;

  static constexpr uint32_t kTries = 8;

  // It tries a few rows, and otherwise the next few at its next step.
  AGENTGPU_LANE void take_row(const Amount& amount) const {
    const uint64_t first = counts_.amount_rows_tried;
    while (counts_.amount_rows_tried != first + kTries) {
      const auto number = static_cast<uint32_t>(counts_.amount_rows_tried++ % limits::kShownAmounts);
      if (const Amount other(shard_, counts_.shown_amounts[number]); other.exists()) {
        if ((other[amount_var::kHolders] | other[amount_var::kWaiting]) != 0) continue;
        other.links().row = 0;
      }
      counts_.shown_amounts[number] = amount.session().ref;
      amount.links().row = number + 1;
      return write_name(table_.rows[number], amount.session());
    }
  }

  AGENTGPU_LANE void write_name(Row& row, const Session& session) const {
    auto& words = shard_.scratch->amount_key = {};
    static_cast<void>(KeyTexts<Team>(shard_).read(
        extras_of(shard_, session).key_text,
        [&](uint32_t i, char byte) { words[i / 8] |= uint64_t{static_cast<uint8_t>(byte)} << 8 * (i % 8); }));
    uint64_t checksum = 1;
    for (uint32_t i = 0; i < Row::kKeyWords; ++i) {
      Team::poke(row.key[i], words[i]);
      checksum = Row::checksum_with(checksum, words[i]);
    }
    Team::poke(row.space, uint64_t{session.space});
    Team::poke(row.checksum, Row::checksum_with(checksum, session.space));
    Team::poke(table_.count, static_cast<uint32_t>(arithmetic::min<uint64_t>(counts_.amount_rows_tried,
                                                                             limits::kShownAmounts)));
  }

  const Shard& shard_;
  CensusCounts& counts_;
  shm::AmountTable& table_;
};

}  // namespace agentgpu::device
