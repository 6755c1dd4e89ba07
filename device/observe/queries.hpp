// Starts surveys, and says what they match. They are sent only what their client's ring has spare room for.
#pragma once

#include "device/round/decision_writer.hpp"

namespace agentgpu::device {

template <typename Team>
class Surveyor {
 public:
  // The longest that a session is shown in.
  static constexpr int32_t kSightSlots = 3 + shm::kKeySlotsMax;

  AGENTGPU_LANE explicit Surveyor(const Shard& shard)
      : shard_(shard), state_(*shard.state), surveys_(*shard.surveys) {}

  // One lane. A watch is answered now, and a listing when it ends.
  AGENTGPU_LANE void start(Step& step, const shm::InputSlot& input) const {
    const uint16_t number = shard_.scratch->windows[step.window].port;
    Port& port = shard_.ports[number];
    Survey& survey = surveys_.by_port[number];
    const bool is_watch = step.kind == Step::Kind::kWatch;
    if (survey.handle != 0 || (is_watch && !has_room_for_watch(port.space))) {
      step.status = shm::Status::kRefused;
      step.reason = shm::Reason::kBusy;
      return DecisionWriter<Team>(shard_, port).write_bare(step, input, 0);
    }
    read(input, survey);
    survey.cursor ^= shm::first_cursor_of(shard_.number);  // Another shard's is then past the end.
    survey.handle = port.handle;
    if ((input.flags & shm::input_flag::kOnlooker) != 0) surveys_.onlookers[number] = port.handle;
    if (is_watch) {
      surveys_.watchers[state_.watcher_count++] = number;
      DecisionWriter<Team>(shard_, port).write_bare(step, input, 0);
    } else {
      surveys_.listers[state_.lister_count++] = number;
    }
  }

  // One lane. Forgets those that are over, or whose client has gone.
  AGENTGPU_LANE void prune() const {
    prune(surveys_.listers.data(), state_.lister_count);
    prune(surveys_.watchers.data(), state_.watcher_count);
  }

  // One lane, between rounds. Returns whether any watch can see; if none can, steps pay nothing for them.
  [[nodiscard]] AGENTGPU_RARE bool tend_watches() const {
    bool any_sees = false;
    for (uint32_t i = 0; i < state_.watcher_count; ++i) {
      Survey& survey = surveys_.by_port[surveys_.watchers[i]];
      if (survey.is_blind != 0 &&
          shard_.ports[surveys_.watchers[i]].spare_slots >= int32_t{limits::kDecisionSlots / 2}) {
        survey.is_blind = 0;
        ++survey.gaps;
      }
      any_sees |= survey.is_blind == 0;
    }
    return any_sees;
  }

  // `left` is a state that the session has just left, which counts as well.
  [[nodiscard]] AGENTGPU_LANE bool matches(const Survey& survey, const Session& session,
                                           uint32_t left = shm::kNoState) const {
    const StateLabel* const labels = shard_.tables.labels;
    if (survey.program != 0 && labels[session.state].program != survey.program) return false;
    if (survey.state != 0 && labels[session.state].name != survey.state &&
        (left == shm::kNoState || labels[left].name != survey.state))
      return false;
    if (survey.is_ownerless && is_served(shard_, session.owner)) return false;
    if (survey.age_min_ms > 0 || survey.age_max_ms != kNever) {
      if (age_ms(session) < survey.age_min_ms || age_ms(session) > survey.age_max_ms) return false;
    }
    return KeyTexts<Team>(shard_).starts_with(session.key_text, survey.prefix.data(), survey.prefix_bytes);
  }

  // Whether it could match where there is no session.
  static constexpr bool is_by_key_alone(const Survey& survey) {
    return (survey.program | survey.state | survey.prefix_bytes) == 0 && !survey.is_ownerless &&
           survey.age_min_ms <= 0 && survey.age_max_ms == kNever;
  }

  [[nodiscard]] AGENTGPU_LANE shm::Sighting sighting_of(const Session& session) const {
    shm::Sighting sighting{};
    sighting.age_ms = age_ms(session);
    sighting.pending = session.pending;
    return sighting;
  }

 private:
  [[nodiscard]] AGENTGPU_LANE int64_t age_ms(const Session& session) const {
    return (state_.now_ns - session.opened_ns) / kNsPerMs;
  }

  [[nodiscard]] AGENTGPU_LANE bool has_room_for_watch(Space space) const {
    uint32_t own = 0;
    for (uint32_t i = 0; i < state_.watcher_count; ++i)
      own += shard_.ports[surveys_.watchers[i]].space == space ? 1 : 0;
    return state_.watcher_count < limits::kWatches && own < limits::kWatchesInSpace;
  }

  // Any bytes make some survey.
  static AGENTGPU_LANE void read(const shm::InputSlot& input, Survey& survey) {
    survey = {};
    survey.key = key_of(input);
    survey.age_max_ms = kNever;
    survey.cursor = has_run(input) ? run_of(input) : 0;
    survey.limit = UINT32_MAX;
    survey.tag = tag_of(input);
    survey.program = input.name;
    survey.is_ownerless = (input.flags & shm::input_flag::kOwnerless) != 0;
    ValueReader reader(input);
    for (uint32_t i = 0; i < input.value_count; ++i) {
      const auto [term, value] = reader.next();
      if (term == shm::kStateTerm) survey.state = static_cast<shm::Name>(value);
      if (term == shm::kAgeMinMsTerm) survey.age_min_ms = value;
      if (term == shm::kAgeMaxMsTerm) survey.age_max_ms = value;
      if (term == shm::kLimitTerm) survey.limit = static_cast<uint32_t>(value);
      if (term == shm::kOnlyCountsTerm) survey.only_counts = value != 0;
    }
    survey.prefix_bytes =
        static_cast<uint8_t>(arithmetic::min(uint32_t{input.index}, uint32_t{limits::kKeyBytes}));
    for (uint32_t i = 0; i < survey.prefix_bytes; ++i) survey.prefix[i] = reader.text_at(i);
  }

  AGENTGPU_LANE void prune(uint16_t* ports, uint32_t& count) const {
    uint32_t kept = 0;
    for (uint32_t i = 0; i < count; ++i) {
      Survey& survey = surveys_.by_port[ports[i]];
      if (!is_served(shard_, survey.handle)) survey.handle = 0;
      if (survey.handle != 0) ports[kept++] = ports[i];
    }
    count = kept;
  }

  const Shard& shard_;
  State& state_;
  Surveys& surveys_;
};

}  // namespace agentgpu::device
