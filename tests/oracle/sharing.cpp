#include "tests/oracle/sharing.hpp"

#include <algorithm>
#include <utility>

namespace oracle {
namespace {

constexpr int kMovesThatLeave = 3;
// What a round of every team has room for.
constexpr int kLooksPerRound = 64;
constexpr size_t kTimersPerRound = 32;

}  // namespace

std::vector<Part> parts_of(const Program& program, const Values& vars) {
  std::vector<Part> parts;
  for (int64_t number = 1; const Need& need : program.needs) {
    if (vars.at(need.amount) != 0)
      parts.push_back({number, vars.at(need.amount), std::max<int64_t>(vars.at(need.size), 0)});
    ++number;
  }
  return parts;
}

std::vector<int64_t> line_of(const std::vector<Part>& parts) {
  std::vector<int64_t> line(parts.empty() ? 0 : parts.back().number);
  for (const Part& part : parts) line[part.number - 1] = part.amount;
  return line;
}

bool has_room(const Values& amount, int64_t size) {
  if (size > amount.at("most")) return true;
  return amount.at("places") >= 1 && amount.at("free") >= size && __int128{amount.at("held")} + size <= kMax;
}

void Sharing::add(Session& opened) {
  if (opened.program->shares && opened.key.starts_with(kSharedPrefix))
    amounts_[amount_of(opened.run)] = &opened;
  if (!opened.program->needs.empty()) claims_[opened.run] = {&opened, parts_of(*opened.program, opened.vars)};
}

void Sharing::follow_up(const std::vector<Session*>& stepped) {
  for (const Session* session : stepped) {
    if (session->state->final) amounts_.erase(amount_of(session->run));
  }
  pass_on_use(stepped);
  for (Session* session : stepped) {
    if (const auto found = claims_.find(session->run); found != claims_.end()) {
      Claim& claim = found->second;
      if (claim.stage == Stage::kReleased || session->state->final || session->vars.at("released") != 0)
        release(claim);
    }
    if (session->state->final) remove(*session);
  }
  recount();
}

void Sharing::pass_on_use(const std::vector<Session*>& stepped) {
  struct Use {
    __int128 charged = 0;
    __int128 refunded = 0;
  };
  std::map<int64_t, Use> uses;
  for (Session* session : stepped) {
    for (const Need& need : session->program->needs) {
      const int64_t used = std::exchange(session->vars.at(need.used), 0);
      const int64_t amount = session->vars.at(need.amount);
      if (used != 0 && amounts_.contains(amount))
        (used > 0 ? uses[amount].charged : uses[amount].refunded) += used;
    }
  }
  for (const auto& [name, use] : uses) {
    Session& amount = *amounts_.at(name);
    const int64_t before = amount.vars.at("used");
    // Sums that saturate depend on the order of their terms.
    is_undetermined_ |= use.charged != 0 && use.refunded != 0 &&
                        (before + use.charged > kMax || before + use.refunded < kMin);
    set(amount, "used", before + use.charged + use.refunded);
    set(amount, "free", amount.vars.at("free") - use.charged);
    woken_[amount.run] = &amount;
    tally_.refunds += use.refunded != 0 ? 1 : 0;
  }
}

void Sharing::note_resume(Session& session) {
  if (claims_.contains(session.run)) session.vars.at("owned") = 1;
}

void Sharing::remove(Session& closed) {
  amounts_.erase(amount_of(closed.run));
  claims_.erase(closed.run);
  woken_.erase(closed.run);
}

void Sharing::note_timers(size_t due_together) {
  is_undetermined_ |= !amounts_.empty() && due_together > kTimersPerRound;
}

std::vector<Session*> Sharing::look() {
  int looks = 0;
  for (recount(); look_at_ownerless() || look_at_oldest(); recount()) ++looks;
  // An engine also looks at claims that then stay.
  is_undetermined_ |= 2 * looks > kLooksPerRound;

  std::vector<Session*> woken;
  for (const auto& [run, session] : std::exchange(woken_, {})) woken.push_back(session);
  note_timers(woken.size());
  return woken;
}

bool Sharing::look_at_ownerless() {
  for (auto& [run, claim] : claims_) {
    if (claim.session->owner || claim.session->vars.at("owned") == 0) continue;
    set(*claim.session, "owned", 0);
    ++(claim.waits() ? tally_.waiters_orphaned : tally_.others_orphaned);
    if (claim.waits()) release(claim);
    return true;
  }
  return false;
}

bool Sharing::look_at_oldest() {
  Older older;
  for (auto& [run, claim] : claims_) {
    if (!claim.waits()) continue;
    if (!stays(claim, older)) {
      decide(claim, older);
      return true;
    }
    older.lines.insert(line_of(claim.parts));
    older.waited_at.insert(claim.waits_at.begin(), claim.waits_at.end());
  }
  return false;
}

bool Sharing::blocks(const Part& part, const Older& older) const {
  return older.waited_at.contains(part.amount) || !has_room(amounts_.at(part.amount)->vars, part.size);
}

bool Sharing::stays(const Claim& claim, const Older& older) const {
  if (claim.stage == Stage::kArrived) return false;
  if (older.lines.contains(line_of(claim.parts))) return true;
  if (!std::ranges::all_of(claim.waits_at, [this](int64_t amount) { return amounts_.contains(amount); }))
    return false;
  return std::ranges::any_of(claim.parts, [&](const Part& part) {
    return claim.waits_at.contains(part.amount) && blocks(part, older);
  });
}

int64_t Sharing::denial_of(const Claim& claim) const {
  std::set<int64_t> earlier;
  for (const auto [number, amount, size] : claim.parts) {
    if (!amounts_.contains(amount)) return -number;
    if (size > amounts_.at(amount)->vars.at("most") || !earlier.insert(amount).second) return number;
  }
  return 0;
}

void Sharing::decide(Claim& claim, const Older& older) {
  if (const int64_t denial = denial_of(claim); denial != 0) {
    ++(claim.stage == Stage::kArrived ? tally_.denied_at_once
       : denial > 0                   ? tally_.denied_later
                                      : tally_.denied_as_gone);
    set(*claim.session, "denied", denial);
    return release(claim);
  }
  claim.stage = Stage::kInLine;
  if (older.lines.contains(line_of(claim.parts))) return void(++tally_.followers);

  const auto blocker =
      std::ranges::find_if(claim.parts, [&](const Part& part) { return blocks(part, older); });
  if (blocker == claim.parts.end()) return grant(claim);
  tally_.blocked_by_older += has_room(amounts_.at(blocker->amount)->vars, blocker->size) ? 1 : 0;
  if (!claim.waits_at.empty() && ++claim.moves <= kMovesThatLeave) claim.waits_at.clear();
  claim.waits_at.insert(blocker->amount);
  tally_.waits_at_several += claim.waits_at.size() > 1 ? 1 : 0;
}

void Sharing::grant(Claim& claim) {
  ++(claim.waits_at.empty() ? tally_.granted_at_once : tally_.granted_later);
  for (const Part& part : claim.parts) {
    Session& amount = *amounts_.at(part.amount);
    set(amount, "free", amount.vars.at("free") - part.size);
    set(amount, "places", amount.vars.at("places") - 1);
    set(amount, "grants", amount.vars.at("grants") + 1);
  }
  claim.stage = Stage::kHolding;
  claim.waits_at.clear();
  set(*claim.session, "granted", 1);
}

void Sharing::release(Claim& claim) {
  claim.stage = Stage::kReleased;
  claim.waits_at.clear();
  claim.session->vars.at("released") = 1;
}

void Sharing::recount() {
  for (const auto& [name, amount] : amounts_) {
    __int128 held = 0;
    int64_t holders = 0;
    int64_t waiting = 0;
    int64_t wanted = 0;
    for (const auto& [run, claim] : claims_) {
      const auto part = std::ranges::find(claim.parts, name, &Part::amount);
      if (part == claim.parts.end()) continue;
      if (claim.stage == Stage::kHolding) {
        held += part->size;
        ++holders;
      }
      if (claim.stage == Stage::kInLine) ++waiting;
      if (wanted == 0 && claim.waits_at.contains(name)) wanted = std::max<int64_t>(part->size, 1);
    }
    // A release alone makes room then, and an engine may see that before the amount's wake or after it.
    is_undetermined_ |= held + wanted > kMax;
    set(*amount, "held", held);
    set(*amount, "holders", holders);
    set(*amount, "waiting", waiting);
    set(*amount, "wanted", wanted);
  }
}

void Sharing::set(Session& session, const char* var, __int128 value) {
  const auto fitted = static_cast<int64_t>(std::clamp<__int128>(value, kMin, kMax));
  if (std::exchange(session.vars.at(var), fitted) != fitted) woken_[session.run] = &session;
}

}  // namespace oracle
