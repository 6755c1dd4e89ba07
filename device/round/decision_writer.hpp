// Encodes decisions into a port's ring. The caller has made sure of the room.
#pragma once

#include <cstring>

#include "device/round/input.hpp"
#include "device/round/pending_ports.hpp"
#include "device/sessions/key_texts.hpp"

namespace agentgpu::device {

template <typename Team>
class DecisionWriter {
 public:
  // Where it is common for many lanes to write at once, they may do it together.
  AGENTGPU_LANE DecisionWriter(const Shard& shard, Port& port, bool is_common = false)
      : shard_(shard), port_(port), is_common_(is_common) {}

  // A decision that shows no state: a refusal, a close, or one about no session.
  AGENTGPU_RARE void write_bare(const Step& step, const shm::InputSlot& input, uint64_t run) const {
    write_short([&](shm::DecisionHead& head) {
      head = {};
      head.key = key_of(input);
      head.run = run;
      head.tag = tag_of(input);
      head.state = shm::kNoState;
      if (shard_.shards > 1 && (step.kind == Step::Kind::kServe || step.kind == Step::Kind::kWatch))
        head.flags = shm::decision_flag::kPartial;
      head.count = step.subject;
      head.status = step.status;
      head.reason = step.reason;
      head.slots = 1;
    });
  }

  AGENTGPU_LANE void write_close_notice(const Session& session, uint32_t flags) const {
    write_short([&](shm::DecisionHead& head) {
      head = {};
      head.key = session.key;
      head.run = session.run;
      head.tag = extras_of(shard_, session).owner_tag;
      head.state = shm::kNoState;
      head.flags = static_cast<uint16_t>(flags | shm::decision_flag::kNotice);
      head.status = shm::Status::kApplied;
      head.slots = 1;
    });
  }

  // A call whose args fit a decision's first slot. Without copies, there is none.
  struct NarrowCall {
    uint32_t number;
    uint16_t copies;
    uint8_t arg_count;
    std::array<int32_t, shm::DecisionHead::kNarrowValues> args;
  };

  AGENTGPU_LANE void write_applied(const Session& session, uint32_t state, uint32_t tag,
                                   const NarrowCall& call) const {
    Team::copy_out(slot(claim(1)), is_common_ && shard_.tuning.joined_writes, [&](shm::DecisionHead& head) {
      head.key = session.key;
      head.run = session.run;
      head.tag = tag;
      head.call = call.number;
      head.state = state;
      head.flags = call.copies > 0 ? shm::decision_flag::kCall : 0;
      head.count = call.copies;
      head.status = shm::Status::kApplied;
      head.reason = shm::Reason::kNone;
      head.slots = 1;
      head.value_count = call.arg_count;
      AGENTGPU_UNROLL
      for (uint32_t i = 0; i < shm::DecisionHead::kNarrowValues; ++i) head.narrow[i] = call.args[i];
    });
  }

  AGENTGPU_LANE void write_end(uint32_t tag, uint64_t cursor, uint32_t found) const {
    write_short([&](shm::DecisionHead& head) {
      head = {};
      head.run = cursor;
      head.tag = tag;
      head.call = found;
      head.state = shm::kNoState;
      head.slots = 1;
    });
  }

  AGENTGPU_RARE void write_match(Session& session, shm::Status status, uint32_t tag, uint32_t flags,
                                 const shm::Observation& observation) const {
    namespace flag = shm::decision_flag;
    write_observation(
        write(session, status, tag, flags | flag::kNotice | flag::kKey | flag::kObservation) - 1,
        observation);
  }

  // Of an input that was refused, and has no session.
  AGENTGPU_RARE void write_match(shm::Key key, uint32_t tag, const shm::Observation& observation) const {
    const uint32_t at = claim(2);
    Team::copy_out(slot(at), false, [&](shm::DecisionHead& head) {
      head = {};
      head.key = key;
      head.tag = tag;
      head.state = shm::kNoState;
      head.flags = shm::decision_flag::kNotice | shm::decision_flag::kObservation;
      head.status = shm::Status::kRefused;
      head.slots = 2;
    });
    write_observation(at + 1, observation);
  }

  // A decision with the session's state, and whatever else `flags` asks for. Returns where it ends.
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  AGENTGPU_LANE uint32_t write(Session& session, shm::Status status, uint32_t tag, uint32_t flags) const {
    namespace flag = shm::decision_flag;
    const StateEntry& state = shard_.tables.states[session.state];
    const int64_t* const values = args_of(session, state);
    const bool has_call = (flags & flag::kCall) != 0;
    const bool has_values = (flags & (flag::kCall | flag::kResult | flag::kReport)) != 0;
    const uint32_t value_count = has_values ? state.arg_count : 0;
    if (has_values && session.is(Session::kWideArgs)) flags |= flag::kWide;
    if (session.is(Session::kFinal)) flags |= flag::kFinal;
    const uint32_t slots = (flags & kMoreSlots) == 0 ? 1 : slots_for(flags, session, state);

    const uint32_t at = claim(slots);
    Team::copy_out(slot(at), is_common_ && shard_.tuning.joined_writes, [&](shm::DecisionHead& head) {
      head.key = session.key;
      head.run = session.run;
      head.tag = tag;
      head.call = has_call ? session.call : 0;
      head.state = session.state;
      head.flags = static_cast<uint16_t>(flags);
      head.count = has_call ? session.count : 0;
      head.status = status;
      head.reason = session.fault;
      head.slots = static_cast<uint8_t>(slots);
      head.value_count = static_cast<uint8_t>(value_count);
      for (uint32_t i = 0; i < shm::DecisionHead::kNarrowValues && i < value_count; ++i) {
        head.narrow[i] = static_cast<int32_t>(values[i]);
      }
    });
    if (slots > 1) write_more(at + 1, flags, session, state);
    return at + slots;
  }

 private:
  static constexpr uint32_t kSlotBytes = sizeof(shm::DecisionSlot);
  static constexpr uint32_t kPrefetchSlots = 16;
  static constexpr uint32_t kMoreSlots = shm::decision_flag::kWide | shm::decision_flag::kOpenIndexes |
                                         shm::decision_flag::kInspection | shm::decision_flag::kKey;

  template <typename Fill>
  AGENTGPU_LANE void write_short(Fill fill) const {
    Team::copy_out(slot(claim(1)), false, fill);
  }

  [[nodiscard]] AGENTGPU_RARE uint32_t slots_for(uint32_t flags, const Session& session,
                                                 const StateEntry& state) const {
    namespace flag = shm::decision_flag;
    return 1 + ((flags & flag::kObservation) != 0 ? 1 : 0) + ((flags & flag::kWide) != 0 ? 1 : 0) +
           ((flags & flag::kOpenIndexes) != 0 ? 1 : 0) +
           ((flags & flag::kInspection) != 0 ? 1 + (state.var_count + state.setting_count + 7) / 8 : 0) +
           ((flags & flag::kKey) != 0
                ? 1 + KeyTexts<Team>(shard_).bytes(extras_of(shard_, session).key_text) / kSlotBytes
                : 0);
  }

  AGENTGPU_RARE void write_more(uint32_t at, uint32_t flags, Session& session,
                                const StateEntry& state) const {
    namespace flag = shm::decision_flag;
    if ((flags & flag::kWide) != 0) write_words(at++, args_of(session, state), state.arg_count);
    if ((flags & flag::kOpenIndexes) != 0) write_open_indexes(slot(at++), session, state);
    if ((flags & flag::kInspection) != 0) write_inspection(at, session, state);
    if ((flags & flag::kKey) != 0) write_key(at, session);  // Never beside an inspection.
  }

  AGENTGPU_LANE void write_observation(uint32_t at, const shm::Observation& observation) const {
    std::memcpy(&slot(at), &observation, sizeof observation);
  }

  AGENTGPU_LANE void write_key(uint32_t at, const Session& session) const {
    const auto put = [&](uint32_t i, char byte) {
      reinterpret_cast<char*>(&slot(at + i / kSlotBytes))[i % kSlotBytes] = byte;
    };
    put(0, static_cast<char>(KeyTexts<Team>(shard_).read(extras_of(shard_, session).key_text,
                                                         [&](uint32_t i, char byte) { put(i + 1, byte); })));
  }

  [[nodiscard]] AGENTGPU_LANE uint32_t claim(uint32_t slots) const {
    const uint32_t at = Team::add(port_.decision_tail, slots);
    AGENTGPU_ASSERT(at + slots - port_.decision_head <= limits::kDecisionSlots);
    if (at == port_.published_tail) [[unlikely]]
      mark_pending<Team>(shard_, port_);
    Team::prefetch_to_write(&slot(at + kPrefetchSlots));
    return at;
  }

  [[nodiscard]] AGENTGPU_LANE shm::DecisionSlot& slot(uint32_t at) const {
    return port_.outbox->decisions.at(at);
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
    words[shm::kTimeoutInMs] = is_timeout_void(shard_, session, state) ? -1 : ms_until(session.timeout_ns);
    words[shm::kDeadlineInMs] = ms_until(session.deadline_ns);
    words[shm::kHasSeq] = session.is(Session::kHasSeq) ? 1 : 0;
    words[shm::kSeq] = extras_of(shard_, session).seq;
    words[shm::kKept] = session.is(Session::kKeep) ? 1 : 0;
    words[shm::kOwned] = is_served(shard_, session.owner) ? 1 : 0;
    words[shm::kIsIdle] = session.is(Session::kIdle) ? 1 : 0;
    each_declared_var(shard_, session,
                      [&](uint32_t i, int64_t value) { slot(at + 1 + i / 8).words[i % 8] = value; });
  }

  const Shard& shard_;
  Port& port_;
  bool is_common_;
};

}  // namespace agentgpu::device
