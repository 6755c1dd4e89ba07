// Views of a session that is an amount or a claim.
#pragma once

#include "device/sessions/timer_tree.hpp"

namespace agentgpu::device {

template <typename Tail>
AGENTGPU_LANE Tail& links_at(const Shard& shard, Ref ref) {
  int64_t* const end = session_at(shard, ref).words() + size_t{2} * (ref >> shard.slot_bits);
  return reinterpret_cast<Tail*>(end)[-1];
}

// A session that has just ended stays linked until its step is followed up, and can't be woken.
AGENTGPU_LANE bool has_ended(const Session& session) {
  return !session.is(Session::kLive) || session.is(Session::kFinal);
}

// Makes the event `wake` due. It takes the place of a deadline, which these programs can't have.
template <typename Team>
AGENTGPU_LANE void wake(const Shard& shard, Session& session) {
  if (has_ended(session) || session.deadline_ns != kNever) return;
  const int64_t covered_ns = session.due_ns();
  session.deadline_ns = shard.state->now_ns;
  TimerTree<Team>(shard).update(session.ref, covered_ns, session.due_ns());
}

// It may be a view of no amount.
class Amount {
 public:
  AGENTGPU_LANE Amount(const Shard& shard, Ref ref)
      : shard_(shard), session_(ref != 0 ? &session_at(shard, ref) : nullptr) {}

  [[nodiscard]] AGENTGPU_LANE bool exists() const { return session_ != nullptr; }
  [[nodiscard]] AGENTGPU_LANE Session& session() const { return *session_; }
  [[nodiscard]] AGENTGPU_LANE AmountLinks& links() const {
    return links_at<AmountLinks>(shard_, session_->ref);
  }
  AGENTGPU_LANE int64_t& operator[](amount_var::Word word) const { return session_->words()[word]; }

  AGENTGPU_LANE void add(amount_var::Word word, int64_t change) const {
    (*this)[word] = arithmetic::add((*this)[word], change);
  }

  // If `held` could saturate, it would stay wrong after the release.
  [[nodiscard]] AGENTGPU_LANE bool has_room_for(int64_t size) const {
    return (*this)[amount_var::kPlaces] > 0 && size <= (*this)[amount_var::kFree] &&
           (*this)[amount_var::kHeld] <= INT64_MAX - size;
  }

  // After a change to its vars, of which its rules and the journal must hear.
  template <typename Team>
  AGENTGPU_LANE void report_change() const {
    wake<Team>(shard_, *session_);
    const uint32_t round = static_cast<uint32_t>(shard_.state->round) | 1U << 31;
    if (links().imaged_round != round) ChangeLogWriter<Team>(shard_).note_image(session_->ref);
    links().imaged_round = round;
  }

 private:
  const Shard& shard_;
  Session* session_;
};

class Claim {
 public:
  AGENTGPU_LANE Claim(const Shard& shard, Ref ref)
      : shard_(shard), session_(session_at(shard, ref)), version_(version_of(shard, session_)) {}

  [[nodiscard]] AGENTGPU_LANE Ref ref() const { return session_.ref; }
  [[nodiscard]] AGENTGPU_LANE Session& session() const { return session_; }
  [[nodiscard]] AGENTGPU_LANE ClaimLinks& links() const { return links_at<ClaimLinks>(shard_, ref()); }
  AGENTGPU_LANE int64_t& operator[](claim_var::Word word) const { return session_.words()[word]; }

  [[nodiscard]] AGENTGPU_LANE uint32_t need_count() const { return version_.need_count; }
  // The run of the amount's session, or 0 if this need is not in use.
  [[nodiscard]] AGENTGPU_LANE uint64_t amount(uint32_t need) const {
    return need < need_count() ? static_cast<uint64_t>(setting(version_.needs[need].amount)) : 0;
  }
  [[nodiscard]] AGENTGPU_LANE int64_t size(uint32_t need) const {
    return arithmetic::max<int64_t>(setting(version_.needs[need].size), 0);
  }
  [[nodiscard]] AGENTGPU_LANE int64_t& used(uint32_t need) const {
    return session_.words()[version_.needs[need].used];
  }
  [[nodiscard]] AGENTGPU_LANE bool is_blocked_at(uint32_t need) const {
    return (links().blocked_needs >> need & 1) != 0;
  }

  // The first of its needs that is of this amount.
  [[nodiscard]] AGENTGPU_LANE uint32_t need_of(uint64_t run) const {
    uint32_t need = 0;
    while (need < need_count() && amount(need) != run) ++need;
    AGENTGPU_ASSERT(need < need_count());
    return need;
  }

 private:
  [[nodiscard]] AGENTGPU_LANE int64_t setting(uint32_t word) const {
    return settings_of(shard_.pools, session_)[word];
  }

  const Shard& shard_;
  Session& session_;
  const VersionEntry& version_;
};

}  // namespace agentgpu::device
