// Lists sessions. Each round advances one listing by a slice of the table.
#pragma once

#include "device/observe/queries.hpp"

namespace agentgpu::device {

template <typename Team>
class Listing {
 public:
  AGENTGPU_LANE Listing(Team& team, const Shard& shard)
      : team_(team), shard_(shard), state_(*shard.state), queries_(shard) {}

  AGENTGPU_RARE void advance() {
    team_.one([&] { state_.lister = next_with_room(); });
    const uint32_t number = team_.agree([&] { return state_.lister; });
    if (number == kNobody) return;
    mark<Mark::kListing>();
    Query& query = shard_.queries->by_port[number];
    const Port& port = shard_.ports[number];

    const TableWalk<Team> walk(shard_, query.cursor);
    const uint32_t looks = walk.next_slice(team_);
    const uint32_t found = team_.scan(
        looks,
        [&](uint32_t i) {
          const Session& session = walk.prefetching_at(i, looks);
          const bool is_in_space = session.is(Session::kLive) && session.space == port.space;
          return is_in_space && queries_.matches(query, session) ? 1U : 0U;
        },
        [&](uint32_t i, uint32_t before, uint32_t is_found) {
          if (is_found != 0 && before <= kShownMax)
            shard_.scratch->matches[before] = static_cast<uint16_t>(i);
        });
    team_.one([&] { show(query, shard_.ports[number], looks, found); });
  }

 private:
  static constexpr uint32_t kNobody = limits::kClients;
  static constexpr uint32_t kShownMax = kMatchesMax - 1;
  static constexpr int32_t kRoom = kShownMax * Queries<Team>::kMatchSlots + 1;

  [[nodiscard]] AGENTGPU_LANE uint32_t next_with_room() const {
    for (uint32_t i = 0; i < state_.lister_count; ++i) {
      const uint32_t number = shard_.queries->listers[++state_.listing_turn % state_.lister_count];
      if (shard_.ports[number].handle != 0 && shard_.ports[number].spare_slots >= kRoom) return number;
    }
    return kNobody;
  }

  // A page ends only where there is one more to show, or at the shard's end.
  AGENTGPU_LANE void show(Query& query, Port& port, uint32_t looks, uint32_t found) const {
    namespace flag = shm::decision_flag;
    const TableWalk<Team> walk(shard_, query.cursor);
    const DecisionWriter<Team> writer(shard_, port);
    const uint32_t most = arithmetic::min(query.limit - query.found, uint32_t{kShownMax});
    const uint32_t taken = query.only_counts ? found : arithmetic::min(found, most);
    for (uint32_t i = 0; i < taken && !query.only_counts; ++i) {
      Session& session = walk.at(shard_.scratch->matches[i]);
      writer.write_match(session, shm::Status::kApplied, query.tag,
                         is_served(shard_, session.owner) ? flag::kOwned : 0,
                         queries_.observation_of(session));
    }
    query.found += taken;
    query.cursor += taken < found ? shard_.scratch->matches[taken] : looks;
    state_.made_progress = 1;
    if (!walk.is_at_end() && (taken == found || query.found < query.limit)) return;
    const uint64_t next = walk.is_at_end() ? shm::first_cursor_of((shard_.number + 1) % shard_.shards)
                                           : shm::first_cursor_of(shard_.number) + query.cursor;
    writer.write_end(query.tag, next, query.found);
    query.handle = 0;
    queries_.prune();
  }

  Team& team_;
  const Shard& shard_;
  State& state_;
  Queries<Team> queries_;
};

}  // namespace agentgpu::device
