#pragma once

#include "device/decision_writer.hpp"

namespace agentgpu::device {

// One page of a listing, on one lane. The cursor is `pool << 32 | slot`: records never move, so a session
// that lives throughout a listing is in it once.
template <typename Team>
AGENTGPU_LANE void list_sessions(const Shard& shard, const Step& step, const shm::InputSlot& input) {
  namespace flag = shm::decision_flag;
  constexpr uint32_t kLooksMax = 2048;  // So that a round with a listing is hardly longer than a full one.
  constexpr uint32_t kRoom = shm::kListSlots * shm::kRoomPerInputSlot - 1;

  Port& port = sender_of(shard, step);
  const DecisionWriter<Team> writer(shard, port);
  const bool wants_owned = (input.flags & shm::input_flag::kOwnerless) == 0;
  const uint32_t first_tail = port.decision_tail;
  uint64_t cursor = has_run(input) ? run_of(input) : 0;
  for (uint32_t looks = 0; looks < kLooksMax && cursor >> 32 < kPools; ++looks) {
    if (port.decision_tail - first_tail + 1 + shm::kKeySlotsMax > kRoom) break;
    const auto pool = static_cast<uint32_t>(cursor >> 32);
    const auto slot = static_cast<uint32_t>(cursor++);
    if (slot >= shard.state->used_count[pool]) {
      cursor = uint64_t{pool + 1} << 32;
      continue;
    }
    Session& session = session_at(shard, pool << shard.slot_bits | slot);
    if (!session.is(Session::kLive) || session.space != port.space) continue;
    const bool is_owned = is_served(shard, session.owner);
    if (is_owned && !wants_owned) continue;
    writer.write(session, shm::Status::kApplied, tag_of(input),
                 flag::kNotice | flag::kKey | (is_owned ? flag::kOwned : 0));
  }
  writer.write_bare(step, input, cursor >> 32 < kPools ? cursor : 0);
}

}  // namespace agentgpu::device
