// Writes decisions into a client's ring, as the engine encodes them. The caller has made sure of the room.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include "perf/peers/handwritten/session.hpp"
#include "shm/segment.hpp"

namespace agentgpu::perf::handwritten {

// Whom a decision is for, and what it says of its step.
struct Verdict {
  uint32_t tag;
  shm::Status status = shm::Status::kApplied;
  uint16_t flags = 0;
};

class Outbox {
 public:
  explicit Outbox(shm::Segment& segment) : segment_(segment) {}

  [[nodiscard]] uint32_t tail() const { return tail_; }

  [[gnu::cold]] void refuse(shm::Key key, uint32_t tag, shm::Reason reason, shm::Name subject = 0) {
    shm::DecisionHead head{};
    head.key = key;
    head.tag = tag;
    head.state = shm::kNoState;
    head.count = subject;
    head.status = shm::Status::kRefused;
    head.reason = reason;
    head.slots = 1;
    std::memcpy(&next_slot(), &head, sizeof head);
  }

  void show_close(const Session& session, uint32_t tag) {
    auto& head = *new (&next_slot()) shm::DecisionHead{};
    head.key = session.key;
    head.run = session.run;
    head.tag = tag;
    head.state = shm::kNoState;
    head.slots = 1;
  }

  // The session's state, and with `kCall` or `kResult` among the flags, the values.
  template <size_t Count = 0>
  [[gnu::always_inline]] void show(const Session& session, Verdict verdict,
                                   const std::array<int64_t, Count>& values = {}, uint8_t more_slots = 0) {
    namespace flag = shm::decision_flag;
    const bool has_call = (verdict.flags & flag::kCall) != 0;
    bool is_wide = Count > shm::DecisionHead::kNarrowValues;
    for (const int64_t value : values) is_wide |= static_cast<int32_t>(value) != value;

    auto& head = *new (&next_slot()) shm::DecisionHead;
    head.key = session.key;
    head.run = session.run;
    head.tag = verdict.tag;
    head.call = has_call ? session.call : 0;
    head.state = session.state;
    head.flags = static_cast<uint16_t>(verdict.flags | (is_wide ? flag::kWide : 0) |
                                       (session.state >= kDone ? flag::kFinal : 0));
    head.count = has_call ? session.count : 0;
    head.status = verdict.status;
    head.reason = session.fault;
    head.slots = static_cast<uint8_t>(1 + (is_wide ? 1 : 0) + more_slots);
    head.value_count = Count;
    if (is_wide) [[unlikely]] {
      std::ranges::copy(values, next_slot().words.begin());
    } else {
      for (size_t i = 0; i != Count; ++i) head.narrow[i] = static_cast<int32_t>(values[i]);
    }
  }

  // Unlike the engine's, it leaves out the call and the result.
  [[gnu::cold]] void show_inspection(const Session& session, const Settings& settings, uint32_t tag,
                                     int64_t now_ns) {
    const Annex& annex = session.annex;
    const auto ms_until = [&](int64_t due_ns) {
      return due_ns == kNever ? -1 : std::max<int64_t>(due_ns - now_ns + kNsPerMs - 1, 0) / kNsPerMs;
    };
    show(session, {.tag = tag, .flags = shm::decision_flag::kInspection}, {}, 1 + (kVarCount + 7) / 8);
    auto& words = (next_slot() = {}).words;
    words[shm::kAgeMs] = (now_ns - annex.opened_ns) / kNsPerMs;
    words[shm::kTimeoutInMs] = ms_until(session.timeout_ns);
    words[shm::kDeadlineInMs] = ms_until(annex.deadline_ns);
    words[shm::kHasSeq] = session.has_seq ? 1 : 0;
    words[shm::kSeq] = session.has_seq ? annex.seq : 0;
    const auto vars = std::bit_cast<VarArray>(AllVars{session.vars, annex.delay_ms, settings});
    for (uint32_t i = 0; i < kVarCount; i += 8) {
      std::copy_n(&vars[i], std::min(kVarCount - i, 8U), next_slot().words.begin());
    }
  }

 private:
  static constexpr uint32_t kSlotsAhead = 16;

  shm::DecisionSlot& next_slot() {
    __builtin_prefetch(&segment_.decisions.at(tail_ + kSlotsAhead), 1);
    return segment_.decisions.at(tail_++);
  }

  shm::Segment& segment_;
  uint32_t tail_ = shm::kFirstPosition;
};

}  // namespace agentgpu::perf::handwritten
