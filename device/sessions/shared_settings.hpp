// Settings are the vars that no rule sets. Most sessions have the same ones, and so share one block.
//
// A new session fills a block of its own, and then trades it for an equal one if a recent session has that.
// No block changes afterwards. Lanes may create side by side, or share, or release.
#pragma once

#include "device/sessions/free_slots.hpp"

namespace agentgpu::device {

template <typename Team>
class SharedSettings {
 public:
  AGENTGPU_LANE explicit SharedSettings(const Shard& shard) : shard_(shard) {}

  // The caller fills in the values.
  [[nodiscard]] AGENTGPU_LANE SettingsRef create(uint32_t count) const {
    if (count == 0) return 0;
    const uint32_t lines = settings_lines(count);
    const SettingsRef ref = lines << kSettingsSlotBits | FreeSlots<Team>(shard_, settings_pool(lines)).take();
    at(ref) = {.users = 1, .count = count, .recent = 0};
    return ref;
  }

  // Returns what to use in place of a block that `create` gave, now that it is filled in.
  [[nodiscard]] AGENTGPU_LANE SettingsRef share(SettingsRef own) const {
    if (own == 0) return 0;
    SettingsBlock& block = at(own);
    SettingsRef& recent = shard_.recent_settings[block.recent = place_for(block)];
    const SettingsRef other = Team::get(recent);
    if (other == 0 || !are_equal(block, at(other))) {
      Team::set(recent, own);
      return own;
    }
    Team::add(at(other).users, 1U);
    give_back(own);
    return other;
  }

  AGENTGPU_LANE void release(SettingsRef ref) const {
    if (ref == 0) return;
    const uint32_t users = Team::add(at(ref).users, ~0U);
    AGENTGPU_ASSERT(users > 0);
    if (users > 1) return;
    SettingsRef& recent = shard_.recent_settings[at(ref).recent];
    if (Team::get(recent) == ref) Team::set(recent, SettingsRef{0});
    give_back(ref);
  }

 private:
  [[nodiscard]] AGENTGPU_LANE SettingsBlock& at(SettingsRef ref) const {
    return settings_block(shard_.pools, ref);
  }

  AGENTGPU_LANE void give_back(SettingsRef ref) const {
    FreeSlots<Team>(shard_, settings_pool(ref >> kSettingsSlotBits))
        .give_back(ref % (1U << kSettingsSlotBits));
  }

  // Settings that collide are only shared less.
  [[nodiscard]] AGENTGPU_LANE uint32_t place_for(SettingsBlock& block) const {
    uint64_t hash = shard_.hash_seed.low;
    for (uint32_t i = 0; i < block.count; ++i)
      hash = (hash << 11 | hash >> 53) + static_cast<uint64_t>(block.values()[i]);
    return static_cast<uint32_t>(arithmetic::mix(hash) >> (64 - kRecentSettingsBits));
  }

  static AGENTGPU_LANE bool are_equal(SettingsBlock& a, SettingsBlock& b) {
    if (a.count != b.count) return false;
    int64_t differences = 0;
    for (uint32_t i = 0; i < a.count; ++i) differences |= a.values()[i] ^ b.values()[i];
    return differences == 0;
  }

  const Shard& shard_;
};

}  // namespace agentgpu::device
