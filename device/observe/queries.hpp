// Starts queries, and says what they match. They are sent only what their client's ring has spare room for.
#pragma once

#include "device/observe/orphans.hpp"
#include "device/round/decision_writer.hpp"

namespace agentgpu::device {

template <typename Team>
class Queries {
 public:
  // The longest that a session is shown in.
  static constexpr int32_t kMatchSlots = 3 + shm::kKeySlotsMax;

  AGENTGPU_LANE explicit Queries(const Shard& shard)
      : shard_(shard), state_(*shard.state), table_(*shard.queries) {}

  // One lane. A watch is answered now, and a listing when it ends.
  AGENTGPU_LANE void start(Step& step, const shm::InputSlot& input) const {
    const uint16_t number = shard_.scratch->windows[step.window].port;
    Port& port = shard_.ports[number];
    Query& query = table_.by_port[number];
    const bool is_watch = step.kind == Step::Kind::kWatch;
    if (query.handle != 0 || (is_watch && !has_room_for_watch(port.space))) {
      step.status = shm::Status::kRefused;
      step.reason = shm::Reason::kBusy;
      return DecisionWriter<Team>(shard_, port).write_bare(step, input, 0);
    }
    read(input, query);
    query.cursor ^= shm::first_cursor_of(shard_.number);  // Another shard's is then past the end.
    query.handle = port.handle;
    if ((input.flags & shm::input_flag::kTransient) != 0) table_.transients[number] = port.handle;
    if (is_watch) {
      table_.watchers[state_.watcher_count++] = number;
      DecisionWriter<Team>(shard_, port).write_bare(step, input, 0);
    } else {
      table_.listers[state_.lister_count++] = number;
      if (query.only_news) {
        query.cursor = TableWalk<Team>::kEnd;
        query.found = table_.orphanings[number] != state_.orphanings ? 1 : 0;
        table_.orphanings[number] = state_.orphanings;
      }
    }
  }

  // One lane. Forgets those that are over, or whose client has gone.
  AGENTGPU_LANE void prune() const {
    prune(table_.listers.data(), state_.lister_count);
    prune(table_.watchers.data(), state_.watcher_count);
  }

  // One lane, between rounds. Returns whether any watch can see; if none can, steps pay nothing for them.
  [[nodiscard]] AGENTGPU_RARE bool resume_watches() const {
    bool any_sees = false;
    for (uint32_t i = 0; i < state_.watcher_count; ++i) {
      Query& query = table_.by_port[table_.watchers[i]];
      if (query.is_paused != 0 &&
          shard_.ports[table_.watchers[i]].spare_slots >= int32_t{limits::kDecisionSlots / 2}) {
        query.is_paused = 0;
        ++query.gaps;
      }
      any_sees |= query.is_paused == 0;
    }
    return any_sees;
  }

  // `left` is a state that the session has just left, which counts as well.
  [[nodiscard]] AGENTGPU_LANE bool matches(const Query& query, const Session& session,
                                           uint32_t left = shm::kNoState) const {
    const StateLabel* const labels = shard_.tables.labels;
    if (query.program != 0 && labels[session.state].program != query.program) return false;
    if (query.state != 0 && labels[session.state].name != query.state &&
        (left == shm::kNoState || labels[left].name != query.state))
      return false;
    if (query.is_ownerless && is_served(shard_, session.owner)) return false;
    if (query.is_orphan && !is_orphan(shard_, session)) return false;
    if (query.age_min_ms > 0 || query.age_max_ms != kNever) {
      if (age_ms(session) < query.age_min_ms || age_ms(session) > query.age_max_ms) return false;
    }
    return KeyTexts<Team>(shard_).starts_with(extras_of(shard_, session).key_text, query.prefix.data(),
                                              query.prefix_bytes);
  }

  // Whether it could match where there is no session.
  static constexpr bool is_by_key_alone(const Query& query) {
    return (query.program | query.state | query.prefix_bytes) == 0 && !query.is_ownerless &&
           !query.is_orphan && query.age_min_ms <= 0 && query.age_max_ms == kNever;
  }

  [[nodiscard]] AGENTGPU_LANE shm::Observation observation_of(const Session& session) const {
    shm::Observation observation{};
    observation.age_ms = age_ms(session);
    observation.pending = session.pending;
    return observation;
  }

 private:
  [[nodiscard]] AGENTGPU_LANE int64_t age_ms(const Session& session) const {
    return (state_.now_ns - session.opened_ns) / kNsPerMs;
  }

  [[nodiscard]] AGENTGPU_LANE bool has_room_for_watch(Space space) const {
    uint32_t own = 0;
    for (uint32_t i = 0; i < state_.watcher_count; ++i)
      own += shard_.ports[table_.watchers[i]].space == space ? 1 : 0;
    return state_.watcher_count < limits::kWatches && own < limits::kWatchesInSpace;
  }

  // Any bytes make some query.
  static AGENTGPU_LANE void read(const shm::InputSlot& input, Query& query) {
    query = {};
    query.key = key_of(input);
    query.age_max_ms = kNever;
    query.cursor = has_run(input) ? run_of(input) : 0;
    query.limit = UINT32_MAX;
    query.tag = tag_of(input);
    query.program = input.name;
    query.is_ownerless = (input.flags & shm::input_flag::kOwnerless) != 0;
    ValueReader reader(input);
    for (uint32_t i = 0; i < input.value_count; ++i) {
      const auto [term, value] = reader.next();
      if (term == shm::kStateTerm) query.state = static_cast<shm::Name>(value);
      if (term == shm::kAgeMinMsTerm) query.age_min_ms = value;
      if (term == shm::kAgeMaxMsTerm) query.age_max_ms = value;
      if (term == shm::kLimitTerm) query.limit = static_cast<uint32_t>(value);
      if (term == shm::kOnlyCountsTerm) query.only_counts = value != 0;
      if (term == shm::kOrphanTerm) query.is_orphan = value != 0;
      if (term == shm::kOnlyNewsTerm) query.only_news = value != 0;
    }
    query.prefix_bytes =
        static_cast<uint8_t>(arithmetic::min(uint32_t{input.index}, uint32_t{limits::kKeyBytes}));
    for (uint32_t i = 0, four = 0; i < query.prefix_bytes; ++i, four >>= 8) {
      if (i % 4 == 0) four = reader.text_at(i);
      query.prefix[i] = static_cast<char>(four);
    }
  }

  AGENTGPU_LANE void prune(uint16_t* ports, uint32_t& count) const {
    uint32_t kept = 0;
    for (uint32_t i = 0; i < count; ++i) {
      Query& query = table_.by_port[ports[i]];
      if (!is_served(shard_, query.handle)) query.handle = 0;
      if (query.handle != 0) ports[kept++] = ports[i];
    }
    count = kept;
  }

  const Shard& shard_;
  State& state_;
  QueryTable& table_;
};

}  // namespace agentgpu::device
