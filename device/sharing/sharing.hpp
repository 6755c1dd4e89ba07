// Grants shared amounts to the claims that wait for them, and keeps count of what those hold and use. It runs
// no rules: it changes built-in vars, and wakes the sessions. So a grant is whole within a round's page of
// the journal. All of it is for one lane.
#pragma once

#include "device/sessions/circular_list.hpp"
#include "device/sharing/amount_rows.hpp"
#include "device/sharing/lines.hpp"

namespace agentgpu::device {

template <typename Team>
class Sharing {
 public:
  AGENTGPU_LANE explicit Sharing(const Shard& shard) : shard_(shard), state_(shard.state->sharing) {}

  // What a step of an amount or a claim means to the others. If it was a close, the record is still intact.
  AGENTGPU_RARE void follow(Session& session, bool is_new) const {
    if (version_of(shard_, session).role == Role::kAmount) {
      follow_amount(Amount(shard_, session.ref), is_new);
    } else {
      follow_claim(Claim(shard_, session.ref), is_new);
    }
    if (has_ended(session)) session.clear(Session::kShares);
  }

  // Looks at up to `most` claims: first those whose owner has gone, and then the oldest that are ready.
  AGENTGPU_RARE void serve(uint32_t most) const {
    for (; most > 0 && next_claim() != 0; --most) {
      const Claim claim(shard_, next_claim());
      lines().make_unready(claim);
      if (is_served(shard_, claim.session().owner) ? decide(claim) : disown(claim)) {
        wake<Team>(shard_, claim.session());
        ChangeLogWriter<Team>(shard_).note_image(claim.ref());
      }
      advance(claim, phase_due(claim));
    }
    state_.has_work = next_claim() != 0;
  }

  // For a port whose client has gone.
  AGENTGPU_LANE void take_back(uint32_t port) const {
    if (Owned(shard_).first(kClaimLists + port) == kNoRef) return;
    Owned(shard_).move_all(kClaimLists + port, kOrphanClaimsList);
    state_.has_work = true;
  }

  // Recovery restores every amount, and then the claims, oldest first. They count themselves in anew.
  AGENTGPU_LANE void restore(Session& session) const {
    session.set(Session::kShares);
    if (version_of(shard_, session).role == Role::kAmount) {
      const Amount amount(shard_, session.ref);
      for (const auto word :
           {amount_var::kHeld, amount_var::kHolders, amount_var::kWaiting, amount_var::kWanted}) {
        if (amount[word] != 0) wake<Team>(shard_, session);
        amount[word] = 0;
      }
    }
    follow(session, true);
  }

 private:
  using Phase = ClaimLinks::Phase;

  // After this many, a claim keeps its places, so that two busy amounts can't send it to and fro for ever.
  static constexpr uint32_t kFreeMoves = 3;

  struct OfOwned {
    static AGENTGPU_LANE Links& at(const Shard& shard, Ref ref) {
      return links_at<ClaimLinks>(shard, ref).owned;
    }
  };
  using Owned = CircularList<OfOwned>;

  [[nodiscard]] AGENTGPU_LANE Lines<Team> lines() const { return Lines<Team>(shard_); }
  [[nodiscard]] AGENTGPU_LANE Amount amount_for(const Claim& claim, uint32_t need) const {
    return SharingIndex(shard_).amount_for(claim, need);
  }
  [[nodiscard]] AGENTGPU_LANE Ref next_claim() const {
    const Ref orphan = Owned(shard_).first(kOrphanClaimsList);
    return orphan != kNoRef ? orphan : state_.ready.first;
  }

  AGENTGPU_LANE void follow_amount(const Amount& amount, bool is_new) const {
    if (is_new) amount.links() = {};
    const bool is_gone = has_ended(amount.session());
    if (is_new != is_gone) {
      SharingIndex(shard_).link_to_amount(amount.session().run) =
          is_new ? amount.session().ref : amount.links().next_in_bucket;
    }
    lines().make_ready(amount.links().blocked.first);
    AmountRows<Team>(shard_).show(amount);
  }

  AGENTGPU_LANE void follow_claim(const Claim& claim, bool is_new) const {
    if (is_new) {
      claim.links() = {};
      lines().make_ready(claim.ref());
    }
    pass_on_use(claim);
    const Phase phase = phase_due(claim);
    if (phase >= Phase::kHolding) lines().make_unready(claim);
    advance(claim, phase);

    const bool has_owner = is_served(shard_, claim.session().owner);
    if (has_owner) claim[claim_var::kOwned] = 1;
    take_off_owners_list(claim);
    if (claim[claim_var::kOwned] != 0 && !has_ended(claim.session())) {
      Owned(shard_).append(has_owner ? kClaimLists + port_of(claim.session().owner) : kOrphanClaimsList,
                           claim.ref());
      claim.links().is_on_owners_list = true;
      if (!has_owner) state_.has_work = true;
    }
    ChangeLogWriter<Team>(shard_).note_image(claim.ref());
  }

  AGENTGPU_LANE void take_off_owners_list(const Claim& claim) const {
    if (claim.links().is_on_owners_list) Owned(shard_).remove(claim.ref());
    claim.links().is_on_owners_list = false;
  }

  // Until the amount's rules have counted the use, nobody is granted it.
  AGENTGPU_LANE void pass_on_use(const Claim& claim) const {
    for (uint32_t need = 0; need < claim.need_count(); ++need) {
      const int64_t used = claim.used(need);
      claim.used(need) = 0;
      const Amount amount = used != 0 ? amount_for(claim, need) : Amount(shard_, 0);
      if (!amount.exists()) continue;
      amount.add(amount_var::kUsed, used);
      amount.add(amount_var::kFree, -arithmetic::max<int64_t>(used, 0));
      amount.report_change<Team>();
    }
  }

  // The phase that its vars call for.
  [[nodiscard]] static AGENTGPU_LANE Phase phase_due(const Claim& claim) {
    const bool is_over = claim[claim_var::kReleased] != 0 || claim[claim_var::kDenied] != 0;
    if (is_over || has_ended(claim.session()) || claim.links().phase == Phase::kOver) return Phase::kOver;
    if (claim[claim_var::kGranted] != 0) return Phase::kHolding;
    return claim.links().line.next != 0 ? Phase::kWaiting : Phase::kArriving;
  }

  // Brings the lists and its amounts' counts in line with a claim's phase.
  AGENTGPU_LANE void advance(const Claim& claim, Phase to) const {
    const Phase from = claim.links().phase;
    if (to == Phase::kOver) claim[claim_var::kReleased] = 1;  // For good, whatever its rules set later.
    if (to == from) return;
    claim.links().phase = to;
    if (to != Phase::kWaiting && claim.links().line.next != 0) {
      lines().block_at(claim, 0);
      lines().leave(claim);
      claim.links().line = {};
    }
    const int64_t waiting = int64_t{to == Phase::kWaiting} - int64_t{from == Phase::kWaiting};
    const int64_t holders = int64_t{to == Phase::kHolding} - int64_t{from == Phase::kHolding};
    shard_.state->totals[shm::kWaitingClaims] += waiting;
    shard_.state->totals[shm::kHoldingClaims] += holders;
    for (uint32_t need = 0; need < claim.need_count() && (waiting | holders) != 0; ++need) {
      const Amount amount = amount_for(claim, need);
      if (!amount.exists()) continue;
      amount.add(amount_var::kWaiting, waiting);
      amount.add(amount_var::kHolders, holders);
      amount.add(amount_var::kHeld, holders * claim.size(need));
      amount.report_change<Team>();
    }
  }

  // What a holder's departure costs is up to its rules. One that only waits is granted nothing any more.
  [[nodiscard]] AGENTGPU_LANE bool disown(const Claim& claim) const {
    take_off_owners_list(claim);
    claim[claim_var::kOwned] = 0;
    if (claim[claim_var::kGranted] == 0) claim[claim_var::kReleased] = 1;
    return true;
  }

  // What a claim's amounts make of it. The sets have a bit for each need.
  struct Prospects {
    uint32_t gone;
    uint32_t too_large;
    uint32_t behind_another;
    uint32_t without_room;
  };

  [[nodiscard]] AGENTGPU_LANE Prospects prospects_of(const Claim& claim) const {
    Prospects found{};
    for (uint32_t need = 0; need < claim.need_count(); ++need) {
      if (claim.amount(need) == 0) continue;
      const Amount amount = amount_for(claim, need);
      const uint32_t bit = 1U << need;
      if (!amount.exists()) {
        found.gone |= bit;
        continue;
      }
      const Ref first = amount.links().blocked.first;
      if (first != 0 && session_at(shard_, first).run < claim.session().run) found.behind_another |= bit;
      if (claim.size(need) > amount[amount_var::kMost] || claim.need_of(claim.amount(need)) != need) {
        found.too_large |= bit;
      } else if (!amount.has_room_for(claim.size(need))) {
        found.without_room |= bit;
      }
    }
    return found;
  }

  // For a claim that has just arrived, or leads its line. Returns whether it is granted or denied.
  [[nodiscard]] AGENTGPU_LANE bool decide(const Claim& claim) const {
    ClaimLinks& links = claim.links();
    AGENTGPU_ASSERT(links.phase == Phase::kArriving || (links.phase == Phase::kWaiting && links.leads_line));
    const Prospects prospects = prospects_of(claim);
    const uint32_t blocking = prospects.behind_another | prospects.without_room;
    if ((blocking & links.blocked_needs) != 0 && (prospects.gone & links.blocked_needs) == 0) return false;
    if (const uint32_t hopeless = prospects.gone | prospects.too_large; hopeless != 0) {
      const uint32_t need = Team::lowest_bit(hopeless);
      claim[claim_var::kDenied] = (prospects.gone >> need & 1) != 0 ? -1 - int64_t{need} : 1 + int64_t{need};
      return true;
    }
    if (links.phase == Phase::kArriving) lines().join(claim);
    if (!links.leads_line) return false;
    if (blocking == 0) return grant(claim);
    const bool keeps_places = links.moves == kFreeMoves;
    if (links.blocked_needs != 0 && !keeps_places) ++links.moves;
    lines().block_at(claim, (keeps_places ? links.blocked_needs : 0U) | 1U << Team::lowest_bit(blocking));
    return false;
  }

  [[nodiscard]] AGENTGPU_LANE bool grant(const Claim& claim) const {
    for (uint32_t need = 0; need < claim.need_count(); ++need) {
      const Amount amount = amount_for(claim, need);
      if (!amount.exists()) continue;
      amount.add(amount_var::kFree, -claim.size(need));
      amount.add(amount_var::kPlaces, -1);
      amount.add(amount_var::kGrants, 1);
    }
    claim[claim_var::kGranted] = 1;
    return true;
  }

  const Shard& shard_;
  SharingState& state_;
};

}  // namespace agentgpu::device
