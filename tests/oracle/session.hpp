// One running instance of a program, and the rules of a step.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "tests/oracle/messages.hpp"
#include "tests/oracle/program.hpp"

namespace oracle {

inline constexpr int kMovesMax = 64;
inline constexpr int64_t kCopiesMax = 256;

// The call of the current state. It stays current after its last copy is answered.
struct IssuedCall {
  uint32_t id = 0;
  uint32_t count = 0;
  Values args = {};
  std::set<uint32_t> unanswered = {};
  bool delivered = false;
  std::optional<int64_t> patience_ms = {};  // A timeout that each delivery starts, and the last answer.
};

struct Owner {
  Client client = 0;
  uint32_t tag = 0;
  bool hears_close = false;
};

struct Session {
  std::string key = {};
  uint64_t run = 0;
  const Program* program = nullptr;
  uint32_t version = 0;
  bool kept = false;
  std::optional<Owner> owner = {};

  const State* state = nullptr;
  Values vars = {};
  uint64_t rules_run = 0;
  std::optional<int64_t> seq = {};
  uint32_t calls_issued = 0;
  std::optional<IssuedCall> call = {};
  Values result = {};
  std::optional<Values> report = {};

  int64_t opened_ms = 0;
  int64_t finished_ms = 0;
  std::optional<int64_t> timeout_due_ms = {};
  std::optional<int64_t> deadline_due_ms = {};
};

// What the decisions don't show, so that a test can tell that its inputs got there.
struct Tally {
  OpCounts evaluated = {};
  std::set<const Rule*> rules_run = {};
  uint64_t longest_chains = 0;  // Steps that made exactly kMovesMax automatic moves, and no fault.
  uint64_t joins = 0;           // Calls of several copies that were all answered.
  uint64_t widest_joins = 0;    // Those among them with kCopiesMax.
  uint64_t timers = 0;          // Fired, whether or not a rule matched.
  uint64_t timers_unmatched = 0;
  uint64_t timer_ties = 0;  // A session's deadline and timeout were due together.
  uint64_t forgotten = 0;
  uint64_t timeouts_from_delivery = 0;  // Fired.
  uint64_t timeouts_put_off = 0;        // By a redelivery.
  uint64_t timeouts_abandoned = 0;      // By an owner that left.

  // Of claims. "At once" is when they first compete.
  uint64_t granted_at_once = 0;
  uint64_t granted_later = 0;
  uint64_t denied_at_once = 0;
  uint64_t denied_later = 0;
  uint64_t denied_as_gone = 0;    // Later.
  uint64_t followers = 0;         // Joined a line behind another.
  uint64_t blocked_by_older = 0;  // At an amount that had room.
  uint64_t waits_at_several = 0;
  uint64_t waiters_orphaned = 0;
  uint64_t others_orphaned = 0;
  uint64_t refunds = 0;
};

// How a step that ran ended.
struct Outcome {
  bool entered = false;  // It entered the state where it rests, so a call or result there is new.
  Reason fault = Reason::kNone;
};

// An event that has passed the checks, or a timer.
struct Trigger {
  std::string event;
  Values fields = {};
  std::optional<uint32_t> copy = {};  // The one that it answers.
};

// None if that is beyond the clock.
std::optional<int64_t> due_after(int64_t now_ms, int64_t duration_ms);

// Sets the deadline and enters the first state.
Outcome start(Session& session, int64_t now_ms, Tally& tally);
// Returns none, having changed nothing, if no rule matches.
std::optional<Outcome> step(Session& session, const Trigger& trigger, int64_t now_ms, Tally& tally);

}  // namespace oracle
