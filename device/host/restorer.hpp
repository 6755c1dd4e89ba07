// Puts a journal's sessions, leases and clients into one shard of an engine that is on the host and has not
// run. The caller vouches for what it puts; `finish` then works out the lists, timers and counts.
#pragma once

#include <array>
#include <cstring>
#include <optional>
#include <queue>
#include <set>
#include <span>
#include <stdexcept>
#include <string_view>
#include <tuple>
#include <vector>

#include "device/cpu/cpu_team.hpp"
#include "device/host/engine.hpp"
#include "device/sessions/session_table.hpp"

namespace agentgpu::device {

class Restorer {
 public:
  Restorer(Engine& engine, uint32_t shard)
      : engine_(engine), shard_(engine.shards_.at(shard)), table_(shard_) {}

  [[nodiscard]] uint64_t hash(shm::Key key, Space space) const { return table_.hash(key, space); }

  // For a caller that looks ahead.
  void prefetch_bucket(uint64_t hash) const { table_.prefetch_bucket(hash); }
  void prefetch_header(const Session& session) const { table_.prefetch_header(session); }
  void prefetch_record(Ref ref) const {
    Hint{&session(ref), ref, record_bytes(ref >> shard_.slot_bits) - 1}.fetch_rest<CpuTeam, 0>();
  }
  [[nodiscard]] const Session* guess(uint64_t hash) const {
    const Ref ref = table_.guess(hash);
    return ref != kNoRef ? &session_at(shard_, ref) : nullptr;
  }

  [[nodiscard]] Ref find(shm::Key key, Space space, uint64_t hash) const {
    const Ref ref = table_.guess(hash);
    if (ref != kNoRef && session_at(shard_, ref).is_named(key, space)) return ref;
    return ref == kNoRef && !table_.has_overflowed(hash) ? kNoRef : table_.find(key, space, hash);
  }

  [[nodiscard]] Session& session(Ref ref) const { return session_at(shard_, ref); }
  [[nodiscard]] SessionExtras& extras(Ref ref) const { return extras_at(shard_, ref); }
  // For a session that has entered a state with a queue.
  void start_hand_outs(Ref ref) const { queue_place_at(shard_, ref).next_copy = 0; }

  [[nodiscard]] bool is_full() const { return sessions() == shard_.sessions_max; }

  // In a full table the oldest final session gives way, as it would to an open. Returns false if that is the
  // newcomer itself. Throws std::length_error if there is none.
  bool make_room_for(const Session& newcomer);

  [[nodiscard]] bool was_evicted(shm::Key key, Space space) const {
    return !gone_.empty() && gone_.contains({key.low, key.high, space});
  }

  // For a key that is new, and has room. `fill(session, extras)` returns its call's next copy for a worker,
  // or throws, and there is then no such session.
  template <typename Fill>
  Ref create(uint64_t hash, uint32_t pool, Fill fill) {
    const Ref ref = table_.create(hash, pool);
    prefetch_later_slot(ref);
    ++shard_.state->sessions;
    Session& session = session_at(shard_, ref);
    session.ref = ref;
    session.settings = 0;
    SessionExtras& extras = extras_at(shard_, ref) = {};
    try {
      const uint16_t next_copy = fill(session, extras);
      if (shard_.tables.states[session.state].queue != 0) queue_place_at(shard_, ref).next_copy = next_copy;
    } catch (...) {
      last_settings_ = 0;
      table_.discard(hash, ref);
      throw;
    }
    session.set(Session::kLive);
    if (!gone_.empty()) offer_up(ref);
    return ref;
  }

  // For a new session that has its state: its vars and settings as declared, and then its other words.
  void put_words(Session& session, std::span<const int64_t> words);

  // Gives a session its key's text, unless it has one. Returns whether it did.
  bool name(Ref ref, std::string_view key_text) {
    KeyPiece& first = extras_at(shard_, ref).key_text;
    if (first.size() != 0) return false;
    KeyTexts<CpuTeam>(shard_).store(first, static_cast<uint32_t>(key_text.size()),
                                    [&](uint32_t i) { return four_bytes(key_text.substr(i)); });
    return true;
  }

  // A lease without a run has ended. Its `queue` is not needed.
  void put(const Lease& lease);

  // In place of leases and clients: every awaited copy that was handed out is taken as a departed worker's.
  void return_copies();

  // Its port must be free. The outboxes stand in for its segments until `Engine::give_segments`.
  void attach(Space space, const RingPositions& progress, uint32_t decision_head,
              std::span<shm::Segment> outboxes);

  // No new client will get this handle.
  void note_handle(uint32_t handle) { engine_.last_handle_ = std::max(engine_.last_handle_, handle); }

  // The sessions' clock reads `now_ns` when the host's reads `host_ns`.
  void finish(int64_t now_ns, int64_t host_ns, uint64_t last_run);

  [[nodiscard]] uint32_t sessions() const { return shard_.state->sessions; }
  [[nodiscard]] uint32_t leases() const { return shard_.state->leases; }
  void list_evicted(std::vector<Erasure>& to) const;

 private:
  using Expiry = std::pair<int64_t, Ref>;

  [[noreturn]] void throw_full(uint32_t most, std::string_view what) const;

  // Never through memory a byte at a time: the load of all four would have to wait for those stores.
  static uint32_t four_bytes(std::string_view text) {
    uint32_t four = 0;
    if (text.size() >= sizeof four) {
      std::memcpy(&four, text.data(), sizeof four);
      return four;
    }
    for (size_t i = 0; i < text.size(); ++i) four |= uint32_t{static_cast<uint8_t>(text[i])} << 8 * i;
    return four;
  }

  // Slots are taken in order, since none has been freed.
  void prefetch_later_slot(Ref ref) const {
    constexpr uint32_t kLead = 8;
    if (ref % (1U << shard_.slot_bits) + kLead >= shard_.sessions_max) return;
    prefetch_record(ref + kLead);
    CpuTeam::prefetch_own(&extras(ref + kLead));
  }

  template <typename Visit>
  void each_session(Visit visit);
  [[nodiscard]] static std::optional<int64_t> expiry_of(const Session& session);
  void learn_layout(const StateEntry& state, const Session& session);
  SettingsRef share_settings(uint32_t count, std::span<const int64_t> words);
  void offer_up(Ref ref);
  void return_copies(Ref ref);
  void finish_session(Ref ref, std::vector<Ref>& finals);
  void finish_finals(std::vector<Ref>& finals);
  void finish_sharers(std::vector<Ref>& sharers);
  void finish_lease(Ref ref);

  Engine& engine_;
  Shard& shard_;
  SessionTable<CpuTeam> table_;
  // Of the version whose first state this is: where each var and each setting is in the declaration.
  uint32_t layout_of_ = shm::kNoState;
  std::array<uint8_t, limits::kVars> var_places_{};
  std::array<uint8_t, limits::kVars> setting_places_{};
  SettingsRef last_settings_ = 0;  // Those of the newest session, or 0 if they may have been freed.
  // These two are empty until the table has been full.
  std::priority_queue<Expiry, std::vector<Expiry>, std::greater<>> oldest_finals_;
  std::set<std::tuple<uint64_t, uint64_t, Space>> gone_;
};

// One for each shard.
class Restorers : public std::vector<Restorer> {
 public:
  explicit Restorers(Engine& engine) {
    for (uint32_t shard = 0; shard < engine.shards(); ++shard) emplace_back(engine, shard);
  }

  Restorer& of(shm::Key key) { return (*this)[shm::shard_of(key, static_cast<uint32_t>(size()))]; }
};

}  // namespace agentgpu::device
