// What crosses the rings: inputs one way, decisions the other, in slots of 64 bytes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "shm/limits.hpp"

namespace agentgpu::shm {

// Raise it with a change to the segments, their records or the catalog that either side would misread.
inline constexpr uint32_t kRingsVersion = 6;

// An interned name of a program, state, event, field, var, effect or argument. 0 is none.
using Name = uint16_t;

// The 128-bit XXH3 of a session's key.
struct Key {
  uint64_t low;
  uint64_t high;
  friend constexpr bool operator==(const Key& a, const Key& b) {
    return ((a.low ^ b.low) | (a.high ^ b.high)) == 0;
  }
};

// kServe makes the client a worker of queue `name`, with a capacity of `index`. It leaves the key at 0.
//
// kList and kWatch show the sessions that fit the `Term`s among their values, the program `name`, and
// the prefix in their text. Each match is a notice with an `Observation`. A client has one query at a time.
// kList takes a cursor in place of `run`, none at first. Its own decision comes last, with the next cursor
// or 0 in `run`, and the number found in `call`. kWatch may have a key, and lasts as long as its client.
//
// A kServe or a kWatch goes to every shard, a kList to that of its cursor, and any other to that of its key.
//
// kDisown and kIdle are ignored unless they come from the session's owner. agentgpu.h describes them.
//
// kSpent gets no decision. After a restart it stands in for a slot of an input that has had one.
enum class InputKind : uint8_t {
  kOpen = 1,
  kEvent,
  kResume,
  kClose,
  kInspect,
  kServe,
  kList,
  kWatch,
  kContinuation,
  kSpent,
  kDisown,
  kIdle
};

namespace input_flag {
inline constexpr uint8_t kKeep = 1;
inline constexpr uint8_t kHasSeq = 2;
inline constexpr uint8_t kHasRun = 4;
// Narrows a query, and keeps a kResume from taking another client's session.
inline constexpr uint8_t kOwnerless = 8;
inline constexpr uint8_t kChild = 16;  // An open for work under way, which a drain lets in.
// For a query whose client will not ride out a restart. The journal then keeps none of its decisions.
inline constexpr uint8_t kTransient = 32;
// For an open or a resume: the owner gets a notice if another client closes the session.
inline constexpr uint8_t kTellClose = 64;
}  // namespace input_flag

// With kOnlyNewsTerm a listing shows nothing. Its count is 1 if there may be new orphans since it last asked.
enum Term : Name {
  kStateTerm = 1,
  kAgeMinMsTerm,
  kAgeMaxMsTerm,
  kLimitTerm,
  kOnlyCountsTerm,
  kOrphanTerm,
  kOnlyNewsTerm
};

// An input is a stream of words over one or more slots:
//
//   key.low | key.high | call << 32, tag | run? | seq? | value... | text...
//
// `value_count` counts values, not words; see `NamedValue`. An open ends in `index` bytes of the key's text.
// Every slot says what it is, so that lanes can each take one without reading the ring in order.
struct InputSlot {
  static constexpr uint32_t kWords = 7;
  static constexpr uint32_t kFixedWords = 3;

  InputKind kind;
  uint8_t slots;  // The input's length; in a continuation, the distance back to its first slot.
  uint8_t flags;
  uint8_t value_count;
  Name name;  // The event, or the program to open.
  uint16_t index;
  std::array<uint64_t, kWords> words;
};

// A word of values has one of three forms:
//
//   bits    63-40  39-32         31  30-16        15  14-0
//   plain   value, in 48 bits                     0   name
//   wide    0                                     1   name    The value is the next word.
//   pair    value  second value  0   second name  1   name    Both are unsigned. The second name is not 0.
//
// Pairs let a model's reply, with its run and five fields, fit one slot.
struct NamedValue {
  Name name;
  int64_t value;
};
inline constexpr uint64_t kWideValue = 1 << 15;

constexpr bool fits_plain_word(int64_t value) { return value << 16 >> 16 == value; }
constexpr bool fits_pair_word(NamedValue first, NamedValue second) {
  return (static_cast<uint64_t>(first.value) >> 24 | static_cast<uint64_t>(second.value) >> 8) == 0 &&
         second.name != 0 && second.name < kWideValue;
}
constexpr uint64_t plain_word(NamedValue only) { return static_cast<uint64_t>(only.value) << 16 | only.name; }
constexpr uint64_t pair_word(NamedValue first, NamedValue second) {
  return static_cast<uint64_t>(first.value) << 40 | static_cast<uint64_t>(second.value) << 32 |
         uint64_t{second.name} << 16 | kWideValue | first.name;
}

constexpr Name name_in(uint64_t word) { return static_cast<Name>(word % kWideValue); }
constexpr bool is_plain_word(uint64_t word) { return (word & kWideValue) == 0; }
constexpr bool is_pair_word(uint64_t word) { return !is_plain_word(word) && name_in(word >> 16) != 0; }
constexpr bool is_pair_of(uint64_t word, Name first, Name second) {
  return static_cast<uint32_t>(word) == (uint32_t{second} << 16 | kWideValue | first);
}
constexpr NamedValue plain_value(uint64_t word) { return {name_in(word), static_cast<int64_t>(word) >> 16}; }
constexpr NamedValue first_of_pair(uint64_t word) {
  return {name_in(word), static_cast<int64_t>(word >> 40)};
}
constexpr NamedValue second_of_pair(uint64_t word) {
  return {name_in(word >> 16), static_cast<uint8_t>(word >> 32)};
}

inline constexpr uint32_t kInputSlotsMax =
    (InputSlot::kFixedWords + 2 + 2 * limits::kVars + limits::kKeyBytes / 8 + InputSlot::kWords - 1) /
    InputSlot::kWords;

enum class Status : uint8_t { kApplied, kTimer, kDuplicate, kStale, kIgnored, kRefused };
inline constexpr uint32_t kStatusCount = 6;

enum class Reason : uint8_t {
  kNone,
  // Why an input was refused.
  kMalformed,
  kNoSession,
  kUnknownProgram,
  kUnknownEvent,
  kUnknownField,
  kUnknownVar,
  kIndexOutOfRange,
  kTableFull,
  kOverQuota,
  kUnknownQueue,
  kOtherQueue,  // The client already serves another.
  // Why a session faulted.
  kTooManyMoves,
  kTooManyCopies,
  kTooManyCalls,
  // More refusals.
  kDraining,
  kBusy,       // The client has a query already, or there are too many watches.
  kNotShared,  // The key of a claim lacks `kSharedPrefix`.
};

namespace decision_flag {
inline constexpr uint16_t kNotice = 1;  // For the owner, about a step that it did not ask for.
inline constexpr uint16_t kFinal = 2;
inline constexpr uint16_t kCall = 4;
inline constexpr uint16_t kResult = 8;
inline constexpr uint16_t kElsewhere = 16;
inline constexpr uint16_t kRedelivered = 32;
// Each of these adds slots of words after the first, in this order.
inline constexpr uint16_t kWide = 64;          // One: the values, in place of `narrow`.
inline constexpr uint16_t kOpenIndexes = 128;  // One: a bit for each unanswered copy.
inline constexpr uint16_t kInspection = 256;   // One of `InspectionWord`s, then the vars.
inline constexpr uint16_t kKey = 512;          // Up to four: a byte of length, then the key's text.

inline constexpr uint16_t kWork = 1024;   // A notice for a worker: the copy whose index is in `tag`.
inline constexpr uint16_t kOwned = 2048;  // Of a listed session.
inline constexpr uint16_t kReport = 4096;
inline constexpr uint16_t kObservation = 8192;  // Adds a last slot.
// One of several shards' answers to a serve or a watch. The library passes on one of them.
inline constexpr uint16_t kPartial = 16384;
// A close notice that found no room to spare. It stands for any others that find none before it is read.
inline constexpr uint16_t kOverflow = 32768;
}  // namespace decision_flag

inline constexpr uint32_t kNoState = 0xFFFF'FFFF;

struct DecisionHead {
  static constexpr uint32_t kNarrowValues = 5;

  Key key;
  uint64_t run;
  uint32_t tag;
  uint32_t call;
  uint32_t state;  // An index into the catalog's states.
  uint16_t flags;
  uint16_t count;  // The call's copies; in a refusal, the name at fault.
  Status status;
  Reason reason;
  uint8_t slots;
  uint8_t value_count;
  std::array<int32_t, kNarrowValues> narrow;
};

struct alignas(64) DecisionSlot {
  std::array<int64_t, 8> words;
};

enum InspectionWord : uint8_t { kAgeMs, kTimeoutInMs, kDeadlineInMs, kHasSeq, kSeq, kKept, kOwned, kIsIdle };

// What a step was for. Journals store these numbers, as they do a status and a reason.
enum class Cause : uint8_t { kNone, kOpen, kEvent, kResume, kClose, kTimeout, kDeadline, kWake };

struct StepFacts {
  uint32_t from_state;  // Or kNoState.
  uint32_t answered_call;
  uint16_t index;
  Name name;     // The event, or the program to open.
  Name subject;  // The name at fault, in a refusal.
  Cause cause;
  Reason reason;
};

struct alignas(64) Observation {
  int64_t age_ms;
  uint32_t pending;
  // For a watch.
  StepFacts step;
  int64_t host_ns;
  uint32_t gaps;  // How often, so far, it has been left without steps for want of room.
};

// An input is admitted only with this much room for each of its slots: its decision, and before
// that the notice which its session may still owe the sender. An inspection is
// padded to buy more.
inline constexpr uint32_t kDecisionSlotsMax = 3;
inline constexpr uint32_t kRoomPerInputSlot = 2 * kDecisionSlotsMax;
inline constexpr uint32_t kRoomPerWaitingSlot = 2;  // Its session owes no notice, and it shows no indexes.
inline constexpr uint32_t kInspectSlots = 4;
inline constexpr uint32_t kKeySlotsMax = limits::kKeyBytes / sizeof(DecisionSlot) + 1;

static_assert(kInspectSlots * kRoomPerInputSlot >= kRoomPerInputSlot + 1 + (limits::kVars + 7) / 8);
static_assert(sizeof(InputSlot) == 64 && offsetof(InputSlot, words) == 8);
static_assert(sizeof(DecisionHead) == 64 && offsetof(DecisionHead, narrow) == 44);
static_assert(sizeof(DecisionSlot) == 64 && sizeof(Observation) == 64 && limits::kArgs <= 8 &&
              limits::kNames <= kWideValue);

}  // namespace agentgpu::shm
