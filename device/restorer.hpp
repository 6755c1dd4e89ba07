// Puts a journal's sessions, leases and clients into an engine that is on the host and has not run.
// The caller vouches for what it puts; `finish` then works out the lists, timers and counts.
#pragma once

#include <stdexcept>
#include <string_view>

#include "device/cpu_team.hpp"
#include "device/engine.hpp"
#include "device/session_table.hpp"

namespace agentgpu::device {

class Restorer {
 public:
  explicit Restorer(Engine& engine) : engine_(engine), shard_(engine.shard_), table_(shard_) {}

  // For a caller that looks ahead: first this, later `prefetch_record`, and later still `put` or `erase`.
  [[nodiscard]] uint64_t prefetch_bucket(shm::Key key, Space space) const {
    const uint64_t hash = table_.hash(key, space);
    table_.prefetch_bucket(hash);
    return hash;
  }
  void prefetch_record(uint64_t hash) const {
    if (const Ref ref = table_.guess(hash); ref != kNoRef)
      table_.prefetch_record(session_at(shard_, ref), ref);
  }

  // Replaces the session of that key, if there is one. Returns where its words go. An empty `key_text`
  // leaves the one that it has. Throws std::length_error if the table is full.
  int64_t* put(const Session& session, uint64_t hash, uint32_t pool, uint32_t next_copy,
               std::string_view key_text) {
    Ref ref = table_.guess(hash);
    if (ref == kNoRef || !is_same(ref, session, pool)) ref = find_or_create(session, hash, pool);
    Session& record = session_at(shard_, ref);
    const uint32_t first_piece = record.key_text != 0 || key_text.empty() ? record.key_text : store(key_text);
    record = session;
    record.key_text = first_piece;
    if (shard_.tables.states[session.state].queue != 0) queue_place_at(shard_, ref).next_copy = next_copy;
    return record.words();
  }
  void erase(shm::Key key, Space space, uint64_t hash);

  // A lease without a run has ended. Its `queue` is not needed.
  void put(const Lease& lease);

  // Its port must be free. The outbox stands in for its segment until `Engine::give_segment`.
  void attach(Space space, const Progress& progress, uint32_t decision_head, shm::Segment& outbox);

  // The sessions' clock reads `now_ns` when the host's reads `host_ns`.
  void finish(int64_t now_ns, int64_t host_ns, uint64_t last_run);

  [[nodiscard]] uint32_t sessions() const { return shard_.state->sessions; }
  [[nodiscard]] uint32_t leases() const { return shard_.state->leases; }

 private:
  [[nodiscard]] bool is_same(Ref ref, const Session& session, uint32_t pool) const {
    const Session& record = session_at(shard_, ref);
    return record.is_named(session.key, session.space) && record.run == session.run &&
           ref >> shard_.slot_bits == pool;
  }
  Ref find_or_create(const Session& session, uint64_t hash, uint32_t pool);
  uint32_t store(std::string_view key_text);

  void finish_session(Ref ref, std::vector<Ref>& finals);
  void finish_finals(std::vector<Ref>& finals);
  void finish_lease(Ref ref);
  void note_handle(uint32_t handle) { engine_.last_handle_ = std::max(engine_.last_handle_, handle); }

  Engine& engine_;
  Shard& shard_;
  SessionTable<CpuTeam> table_;
};

}  // namespace agentgpu::device
