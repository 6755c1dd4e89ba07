// Takes in the clients that came and went while the team was parked.
#pragma once

#include "device/cohorts/waiting_events.hpp"
#include "device/observe/queries.hpp"
#include "device/queues/queues.hpp"
#include "device/sessions/session_lists.hpp"
#include "device/sharing/sharing.hpp"

namespace agentgpu::device {

template <typename Team>
class Attachments {
 public:
  AGENTGPU_LANE Attachments(Team& team, const Shard& shard)
      : team_(team), shard_(shard), state_(*shard.state), scratch_(*shard.scratch) {}

  AGENTGPU_LANE void take_in() {
    const bool has_changed = team_.decide([&] {
      scratch_.windows[kTimerWindow].end = Team::kSteps;
      Orphans<Team>(shard_).begin_count();
      return state_.attachments_version != shard_.attachments_version;
    });
    if (has_changed) update();
  }

 private:
  AGENTGPU_LANE void update() {
    team_.each(limits::kClients, [&](uint32_t number) {
      const PortBinding& attachment = shard_.attachments[number];
      Port& port = shard_.ports[number];
      if (port.attached_handle != attachment.handle) {
        if (port.span > 0) Team::set(state_.cohorts.has_lost_ring, 1U);
        // A client that only made queries has owned nothing.
        if (port.attached_handle != 0 && port.attached_handle != shard_.queries->transients[number])
          Orphans<Team>(shard_).note_orphaning();
        port = {};
        port.handle = port.attached_handle = attachment.handle;
        port.input_head = port.decision_head = port.decision_tail = port.published_tail = shm::kFirstPosition;
        SessionLists<Team>(shard_).defer_update(number);
      }
      port.segment = attachment.segment;
      port.outbox = attachment.outbox;
      port.space = attachment.space;
    });
    team_.each(shard_.polled_count, [&](uint32_t turn) {
      Port& port = shard_.ports[shard_.polled[turn]];
      port.turn = static_cast<uint16_t>(turn);
      if constexpr (TakesStrips<Team>) IdlePorts<Team>(shard_).mark_active(port);
      if (port.handle != 0) Team::poke(shard_.control->news[shard_.polled[turn]], port.published_tail);
    });
    team_.one([&] {
      for (uint32_t i = 0; i < state_.list_update_count; ++i) {
        SessionLists<Team>(shard_).orphan(scratch_.list_updates[i]);
        Queues<Team>(shard_).take_back(scratch_.list_updates[i]);
        Sharing<Team>(shard_).take_back(scratch_.list_updates[i]);
      }
      Queries<Team>(shard_).prune();
      state_.list_update_count = state_.first_turn = 0;
      state_.attachments_version = shard_.attachments_version;
    });
    if (team_.agree([&] { return state_.cohorts.has_lost_ring != 0; }))
      WaitingEvents<Team>(shard_).count_anew(team_);
  }

  Team& team_;
  const Shard& shard_;
  State& state_;
  Scratch& scratch_;
};

}  // namespace agentgpu::device
