// Encodes decisions into a port's ring. The caller has made sure of the room.
#pragma once

#include "device/input.hpp"
#include "device/shard.hpp"

namespace agentgpu::device {

template <typename Team>
class DecisionWriter {
 public:
  AGENTGPU_LANE DecisionWriter(const Shard& shard, Port& port) : shard_(shard), port_(port) {}

  // A decision that shows no state: a refusal or a close.
  AGENTGPU_LANE void write_bare(const Step& step, const shm::InputSlot& input, uint64_t run) const {
    Team::copy_out(slot(claim(1)), [&] {
      return shm::DecisionHead{.key = key_of(input),
                               .run = run,
                               .tag = tag_of(input),
                               .call = 0,
                               .state = shm::kNoState,
                               .flags = 0,
                               .count = step.subject,
                               .status = step.status,
                               .reason = step.reason,
                               .slots = 1,
                               .value_count = 0,
                               .narrow = {}};
    });
  }

  // A decision with the session's state, and whatever else `flags` asks for.
  AGENTGPU_LANE void write(Session& session, shm::Status status, uint32_t tag, uint32_t flags) const {
    namespace flag = shm::decision_flag;
    const StateEntry& state = shard_.tables.states[session.state];
    const int64_t* const values = args_of(session, state);
    const uint32_t value_count = (flags & (flag::kCall | flag::kResult)) != 0 ? state.arg_count : 0;

    bool is_wide = value_count > shm::DecisionHead::kNarrowValues;
    const auto narrowed = [&](uint32_t i) {
      const int64_t value = i < value_count ? values[i] : 0;
      is_wide |= static_cast<int32_t>(value) != value;
      return static_cast<int32_t>(value);
    };
    const std::array narrow{narrowed(0), narrowed(1), narrowed(2), narrowed(3), narrowed(4)};
    flags |= (is_wide ? flag::kWide : 0) | (session.is(Session::kFinal) ? flag::kFinal : 0);
    const uint32_t slots = 1 + (is_wide ? 1 : 0) + ((flags & flag::kOpenIndexes) != 0 ? 1 : 0) +
                           ((flags & flag::kInspection) != 0 ? 1 + (state.var_count + 7) / 8 : 0);
    const bool has_call = (flags & flag::kCall) != 0;

    uint32_t at = claim(slots);
    Team::copy_out(slot(at++), [&] {
      return shm::DecisionHead{.key = session.key,
                               .run = session.run,
                               .tag = tag,
                               .call = has_call ? session.call : 0,
                               .state = session.state,
                               .flags = static_cast<uint16_t>(flags),
                               .count = has_call ? session.count : uint16_t{0},
                               .status = status,
                               .reason = session.fault,
                               .slots = static_cast<uint8_t>(slots),
                               .value_count = static_cast<uint8_t>(value_count),
                               .narrow = {narrow[0], narrow[1], narrow[2], narrow[3], narrow[4]}};
    });
    if (is_wide) write_words(at++, values, value_count);
    if ((flags & flag::kOpenIndexes) != 0) write_open_indexes(slot(at++), session, state);
    if ((flags & flag::kInspection) != 0) write_inspection(at, session, state);
  }

 private:
  static constexpr uint32_t kPrefetchSlots = 16;

  [[nodiscard]] AGENTGPU_LANE uint32_t claim(uint32_t slots) const {
    const uint32_t at = Team::add(port_.decision_tail, slots);
    Team::prefetch_to_write(&slot(at + kPrefetchSlots));
    return at;
  }

  [[nodiscard]] AGENTGPU_LANE shm::DecisionSlot& slot(uint32_t at) const {
    return port_.segment->decisions.at(at);
  }

  AGENTGPU_LANE void write_words(uint32_t at, const int64_t* words, uint32_t count) const {
    for (uint32_t i = 0; i < count; ++i) slot(at + i / 8).words[i % 8] = words[i];
  }

  static AGENTGPU_LANE void write_open_indexes(shm::DecisionSlot& out, Session& session,
                                               const StateEntry& state) {
    for (uint32_t word = 0; word < limits::kCopies / 64; ++word) {
      const int32_t copies = session.count - static_cast<int32_t>(64 * word);
      const uint64_t issued = copies >= 64 ? ~uint64_t{0} : (uint64_t{1} << arithmetic::max(copies, 0)) - 1;
      const int64_t done = word < answered_words(session.count) ? answered(session, state)[word] : 0;
      out.words[word] = static_cast<int64_t>(issued) & ~done;
    }
  }

  AGENTGPU_LANE void write_inspection(uint32_t at, Session& session, const StateEntry& state) const {
    const int64_t now_ns = shard_.state->now_ns;
    const auto ms_until = [&](int64_t due_ns) -> int64_t {
      if (due_ns == kNever || session.is(Session::kFinal)) return -1;
      return due_ns <= now_ns ? 0 : (due_ns - now_ns - 1) / kNsPerMs + 1;
    };
    auto& words = slot(at).words;
    words[shm::kAgeMs] = (now_ns - session.opened_ns) / kNsPerMs;
    words[shm::kTimeoutInMs] = ms_until(session.timeout_ns);
    words[shm::kDeadlineInMs] = ms_until(session.deadline_ns);
    words[shm::kHasSeq] = session.is(Session::kHasSeq) ? 1 : 0;
    words[shm::kSeq] = session.seq;
    words[shm::kKept] = session.is(Session::kKeep) ? 1 : 0;
    words[shm::kOwned] = has_owner(shard_, session) ? 1 : 0;
    write_words(at + 1, session.words(), state.var_count);
  }

  const Shard& shard_;
  Port& port_;
};

}  // namespace agentgpu::device
