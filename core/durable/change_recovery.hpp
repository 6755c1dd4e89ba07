// Brings restored sessions up to date: applies the changes that follow each one's last whole record, oldest
// first. A change names its session's run and the step that it follows, and is applied on top of no other.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "core/durable/changes.hpp"
#include "core/durable/session_recovery.hpp"

namespace agentgpu::core {

class ChangeRecovery {
 public:
  // `restored` is as `SessionRecovery` left it.
  ChangeRecovery(const Definitions& definitions, device::Restorers& restorers, BadRecordPolicy& bad_records,
                 std::span<const RestoredSession> restored);

  static constexpr bool needs(record::Kind kind) {
    return kind == record::Kind::kClock || kind == record::Kind::kShape || kind == record::Kind::kChanges;
  }

  // Takes those of a block's records that it needs. Blocks come from the first to the last.
  void apply(std::span<Decoder> records, std::string_view body, size_t block);

  // The sessions that a salvage has left at an earlier step, because a change of theirs is lost.
  [[nodiscard]] uint32_t stopped() const { return stopped_; }

 private:
  // Changes whose index entries, and then whose sessions, are fetched together.
  static constexpr size_t kStrip = 64;

  struct Entry {
    uint64_t run;  // 0 if the entry is free.
    device::Ref ref;
    uint16_t shard;
    bool is_stopped;
  };
  // What a shape means for the session's record.
  struct Plan {
    const Definitions::State* to = nullptr;  // Null if no session can take such a step.
    uint32_t from = 0;
    std::array<uint8_t, limits::kVars> words{};  // Of the changed vars.
  };

  void add_shape(const Decoder& record);
  [[nodiscard]] Plan plan_for(const Shape& shape) const;
  void index_sessions_before(Position position);
  void apply_changes(Decoder& record);
  void apply_strip(std::span<const StoredChange> strip);
  void apply(const StoredChange& change, Entry& entry);
  void stop(Entry& entry);

  [[nodiscard]] Entry* index() const { return static_cast<Entry*>(index_.get()); }
  [[nodiscard]] size_t home(uint64_t run) const;
  // The run's entry, or the free one where that would go.
  [[nodiscard]] Entry& entry_for(uint64_t run) const;

  const Definitions& definitions_;
  device::Restorers& restorers_;
  BadRecordPolicy& bad_records_;

  // A hash table of the sessions whose whole record we have passed. Earlier changes so find nothing.
  size_t index_size_;
  std::shared_ptr<void> index_;
  std::span<const RestoredSession> unindexed_;

  // Of the current block.
  Clock clock_;
  std::vector<Shape> shapes_;
  std::vector<Plan> plans_;

  std::vector<StoredChange> strip_{kStrip};
  uint32_t stopped_ = 0;
};

}  // namespace agentgpu::core
