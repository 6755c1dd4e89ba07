// The client's end of the shared memory: for each shard, a ring of inputs and a ring of decisions. It knows
// nothing of the socket.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <unordered_map>

#include "agentgpu/agentgpu.h"
#include "shm/atomics.hpp"
#include "shm/catalog.hpp"
#include "shm/segment.hpp"
#include "shm/sharding.hpp"

namespace agentgpu::client {

// Why an input can't be put in a ring, or null if it can.
const char* problem_with(const agentgpu_input& input);

// What a query is to show. Names and a session of 0 stand for any.
struct Query {
  bool is_watch = false;
  agentgpu_session session = {};
  agentgpu_name program = 0;
  agentgpu_name state = 0;
  std::string_view prefix = {};  // No longer than a key.
  int64_t age_min_ms = 0;
  int64_t age_max_ms = INT64_MAX;
  bool is_ownerless = false;
  bool is_orphan = false;
  // For a listing.
  uint64_t cursor = 0;
  uint32_t limit = UINT32_MAX;
  bool only_counts = false;
  bool only_news = false;     // See `shm::kOnlyNewsTerm`.
  bool is_transient = false;  // See `shm::input_flag::kTransient`.
};

struct Match : shm::Observation {
  agentgpu_name from;  // The name of `step.from_state`.
};

class Channel {
 public:
  // Inputs are submitted at `*virtual_now_ns`, if there is one.
  Channel(std::span<shm::Segment> segments, const shm::Catalog& catalog,
          const int64_t* virtual_now_ns = nullptr);

  // Stops at the first input that has a problem or doesn't fit. Returns how many went in.
  size_t submit(std::span<const agentgpu_input> inputs);

  // Returns false if a ring is full. A listing ends with its shard, at the next one's first cursor.
  bool submit_query(const Query& query);

  // Returns how many it read. It stops early after an inspection or a match, and when it has no room for more
  // keys. A session in a query has its key, program and version, as work does.
  size_t poll(std::span<agentgpu_decision> decisions);
  // What goes with the last decision that a query sent.
  [[nodiscard]] const Match& match() const { return match_; }

  // Goes on in a returning client's new segments, and submits again what the journal lacks. The old ones
  // must last until then. Returns false, having changed nothing, if the positions don't fit what it has seen.
  bool move_to(std::span<shm::Segment> fresh, const shm::Catalog& catalog);

  // Whether the engine has parked and must be woken: for new inputs, or for the room that a poll made.
  bool must_ring_for_inputs();
  bool must_ring_for_room();

  // Asks to be woken by the next decision. Returns false if there is no need to wait.
  bool announce_sleep();
  // After that: whether the daemon's thread must be woken, so that it can wake this client in turn.
  [[nodiscard]] bool must_ring_for_sleep() const {
    return shm::load(rings_[0].segment->dozing, std::memory_order_relaxed) != 0;
  }

  [[nodiscard]] bool has_unread_decisions() const;
  [[nodiscard]] bool has_untaken_inputs() const;
  [[nodiscard]] uint32_t shards() const { return shards_; }
  [[nodiscard]] bool is_in_cluster() const { return trusted_until_ns() != 0; }
  [[nodiscard]] shm::Closure closure() const { return shards_ == 1 ? rings_[0].closure() : any_closure(); }

  agentgpu_name find_name(std::string_view text);
  [[nodiscard]] const char* name_text(agentgpu_name name) const;

 private:
  static constexpr uint32_t kPrefetchSlots = 16;
  static constexpr size_t kKeyArenaBytes = 32 << 10;  // At least 160 keys for each poll.

  // The rings of one shard, with copies of their indexes, so that the hot path seldom touches a line that the
  // engine writes.
  struct Rings {
    shm::Segment* segment;
    uint32_t input_tail;
    uint32_t input_head;
    uint32_t decision_head;
    uint32_t rung_for;
    uint32_t sampled;
    uint32_t gaps;  // Of a watch.
    bool is_held;   // See `completes`.

    bool has_room(uint32_t slots);
    void publish_inputs() const;
    void stamp_sample(uint32_t number);
    bool must_ring(uint32_t wanted_bits);
    [[nodiscard]] bool fits(shm::Segment& fresh) const;
    [[nodiscard]] shm::Closure closure() const {
      // Pairs with the release that closed us: every decision made before that can then be read.
      return static_cast<shm::Closure>(shm::load(segment->closure, std::memory_order_acquire));
    }
  };

  [[nodiscard]] std::span<Rings> all_rings() { return {rings_.data(), shards_}; }
  [[nodiscard]] std::span<const Rings> all_rings() const { return {rings_.data(), shards_}; }

  // Returns how many of the first inputs were events of one slot, and had room.
  static size_t write_short_events(Rings& rings, std::span<const agentgpu_input> inputs);
  // These return false if the input is not in the ring.
  static bool write(Rings& rings, const agentgpu_input& input);
  static bool write_other(Rings& rings, const agentgpu_input& input);
  static bool write_slots(Rings& rings, const agentgpu_input& input, uint32_t slots, uint32_t index,
                          std::string_view key);
  void finish_inputs(Rings& rings, uint32_t first) const;
  void stamp_inputs(shm::Segment& segment, uint32_t first, uint32_t end) const;
  void copy_inputs(const Rings& rings, shm::Segment& fresh, uint32_t first) const;

  // These return whether the same poll may read another. The first stops at one that `keeps` declines.
  template <typename Keeps>
  bool read_ring(Rings& rings, std::span<agentgpu_decision> decisions, size_t& count, Keeps keeps);
  bool read(Rings& rings, agentgpu_decision& decision);
  bool read_extra_slots(Rings& rings, uint32_t at, uint16_t flags, uint32_t state,
                        agentgpu_decision& decision);
  // Returns how many slots it took.
  uint32_t read_inspection(shm::Segment& segment, uint32_t at, const shm::Catalog::State& state);
  void read_key(shm::Segment& segment, uint32_t at, const shm::Catalog::State& state,
                agentgpu_decision& decision);
  void read_match(Rings& rings);
  bool must_ring(uint32_t wanted_bits);

  // For several shards.
  size_t scatter(std::span<const agentgpu_input> inputs);
  size_t gather(std::span<agentgpu_decision> decisions);
  bool have_room(uint32_t slots);
  bool completes(Rings& rings, agentgpu_decision& partial);
  [[nodiscard]] shm::Closure any_closure() const;
  [[nodiscard]] int64_t trusted_until_ns() const {
    return shm::load(rings_[0].segment->trusted_until_ns, std::memory_order_relaxed);
  }
  [[nodiscard]] bool is_out_of_touch() const {
    const int64_t until_ns = trusted_until_ns();
    return until_ns != 0 && shm::boot_ns() > until_ns;
  }

  const shm::Catalog* catalog_;
  const int64_t* virtual_now_ns_;
  uint32_t shards_;
  uint32_t key_bytes_used_ = 0;
  std::array<Rings, limits::kShards> rings_{};
  uint32_t sleeps_ = 0;
  uint32_t last_read_ = 0;                    // A shard.
  std::optional<agentgpu_decision> refusal_;  // Among the answers of the rings that are held.

  Match match_{};
  agentgpu_inspection inspection_{};
  std::array<agentgpu_value, limits::kVars> inspected_vars_{};
  std::unordered_map<std::string_view, agentgpu_name> names_;
  std::array<char, kKeyArenaBytes> keys_{};
};

}  // namespace agentgpu::client
