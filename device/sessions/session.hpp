// A session's record: this header, then the words that its program needs (see `answered_words`). What a
// usual event has no use for is kept apart, so that a record of `tool_loop` is four cache lines.
#pragma once

#include <cstdint>

#include "device/rules/arithmetic.hpp"
#include "device/rules/tables.hpp"
#include "device/team.hpp"
#include "shm/assert.hpp"
#include "shm/records.hpp"

namespace agentgpu::device {

inline constexpr int64_t kNever = INT64_MAX;
inline constexpr int64_t kNsPerMs = 1'000'000;

// Where a record is: `pool << slot_bits | slot`. A pool holds the records of one size.
using Ref = uint32_t;
inline constexpr Ref kNoRef = 0xFFFF'FFFF;

// Where a block of settings is: `lines << kSettingsSlotBits | slot`. 0 if the program has no settings.
using SettingsRef = uint32_t;
inline constexpr uint32_t kSettingsSlotBits = 26;
static_assert(limits::kSessions <= 1 << kSettingsSlotBits);

struct Links {
  Ref previous;
  Ref next;
};

struct alignas(16) Session {
  enum Flag : uint16_t {
    kLive = 1,
    kFinal = 2,
    kKeep = 4,
    kHasSeq = 8,
    kUnseen = 16,          // The owner has not been sent the current call or the result.
    kDelivered = 32,       // Someone may have received the current call.
    kOwesNotice = 64,      // The owner's ring had no room.
    kLinked = 128,         // Its `SessionExtras::links` is in use.
    kWideArgs = 256,       // The args don't fit a decision's first slot.
    kNoticeOfTimer = 512,  // The latest news for the owner is a timer's step.
    kAging = 1024,         // Final, and on its way to being forgotten. It no longer counts against a quota.
    kQueued = 2048,        // Its `QueuePlace` is in use.
    kHasWaiter = 4096,     // An event waits for it in the slot `links.next`, unless its client has gone.
    kTellsClose = 8192,    // The owner wants to hear if another client closes it.
    kShares = 16384,       // It is an amount or a claim, and has not ended.
    kIdle = 32768,         // Its call only waits for someone else, so it needs no owner.
  };

  // Finding a session and its route reads no further than `space`, and so one cache line.
  shm::Key key;
  uint32_t state;
  uint32_t owner;  // A port's handle.
  uint16_t flags;
  Space space;
  shm::Reason fault;
  uint16_t count;
  uint16_t pending;
  uint64_t run;
  uint32_t call;       // The last one issued. It is the current one if `count` is above 0.
  uint32_t history;    // Rules run so far; it seeds `random`.
  int64_t timeout_ns;  // For a final session, when it is forgotten.
  int64_t deadline_ns;
  int64_t opened_ns;
  SettingsRef settings;
  Ref ref;  // Its own.

  [[nodiscard]] constexpr bool is(uint32_t any_flag) const { return (flags & any_flag) != 0; }
  constexpr void set(uint32_t some_flags) { flags = static_cast<uint16_t>(flags | some_flags); }
  constexpr void clear(uint32_t some_flags) { flags = static_cast<uint16_t>(flags & ~some_flags); }

  [[nodiscard]] constexpr bool is_named(shm::Key other, Space in) const {
    return key == other && space == in && is(kLive);
  }

  [[nodiscard]] constexpr int64_t due_ns() const {
    return (flags & (kLive | kFinal)) == kLive ? arithmetic::min(timeout_ns, deadline_ns) : kNever;
  }

  AGENTGPU_LANE int64_t* words() {
    return static_cast<int64_t*>(__builtin_assume_aligned(this + 1, alignof(Session)));
  }
};
static_assert(sizeof(Session) == 80);

// A key's text is a chain of these. The first is the session's own, and has room for a UUID.
struct KeyPiece {
  static constexpr uint32_t kBytes = 40;
  static constexpr uint32_t kMorePerKey = (limits::kKeyBytes - 1) / kBytes;
  static constexpr uint32_t kLast = 0xFFFF'FF00;

  [[nodiscard]] constexpr char byte(uint32_t i) const {
    return static_cast<char>(text[i / 4] >> 8 * (i % 4));
  }
  [[nodiscard]] constexpr bool has_next() const { return next != 0 && next < kLast; }
  [[nodiscard]] constexpr uint32_t size() const { return has_next() ? kBytes : next & ~kLast; }

  std::array<uint32_t, kBytes / 4> text;
  uint32_t next;  // Counted from 1, or kLast plus the bytes that this one holds. 0 if there is no text.
};

struct alignas(16) SessionExtras {
  int64_t seq;
  Links links;
  uint32_t owner_tag;
  KeyPiece key_text;
};
static_assert(sizeof(SessionExtras) == 64);

// A record's header and words, where the header may be a copy in a lane's registers.
struct SessionParts {
  // NOLINTNEXTLINE(google-explicit-constructor): it is a view, as a span is.
  AGENTGPU_LANE SessionParts(Session& record) : header(record), words(record.words()) {}
  AGENTGPU_LANE SessionParts(Session& copy, Session& record) : header(copy), words(record.words()) {}

  Session& header;
  int64_t* words;
};

AGENTGPU_LANE int64_t* args_of(SessionParts session, const StateEntry& state) {
  return session.words + state.var_count;
}
AGENTGPU_LANE int64_t& delivery_timeout_ms(Session& session, const StateEntry& state) {
  return args_of(session, state)[state.arg_count];
}
constexpr uint32_t words_before_answers(const StateEntry& state) {
  return uint32_t{state.var_count} + state.arg_count + uint32_t{state.times_delivery};
}
AGENTGPU_LANE int64_t* answered(SessionParts session, const StateEntry& state) {
  return session.words + words_before_answers(state);
}

AGENTGPU_LANE bool is_answered(SessionParts session, const StateEntry& state, uint32_t index) {
  if (session.header.pending == session.header.count) return false;
  return session.header.pending == 0 || (answered(session, state)[index / 64] >> index % 64 & 1) != 0;
}

AGENTGPU_LANE void mark_answered(SessionParts session, const StateEntry& state, uint32_t index) {
  AGENTGPU_ASSERT(index < session.header.count && !is_answered(session, state, index));
  if (session.header.count > 1) answered(session, state)[index / 64] |= int64_t{1} << index % 64;
  --session.header.pending;
}

// The words that mean something in this state.
constexpr uint32_t words_in_use(const StateEntry& state, uint32_t copies) {
  return words_before_answers(state) + answered_words(copies);
}

// A session's place among those whose call has copies that no worker has had yet.
struct QueuePlace {
  Links links;
  uint16_t next_copy;
  // Of the call that it was queued for, which it may have left by the time it is taken out.
  uint16_t count;
  uint32_t queue;
};
static_assert(sizeof(QueuePlace) == 8 * kQueueWords);

constexpr uint32_t pool_for(uint32_t session_words) { return (session_words + 1) / 2; }
constexpr uint32_t record_bytes(uint32_t pool) { return static_cast<uint32_t>(sizeof(Session)) + 16 * pool; }
inline constexpr uint32_t kSessionWordsMax = limits::kVars + limits::kArgs + 1 + limits::kCopies / 64;
inline constexpr uint32_t kPools = pool_for(kSessionWordsMax + kQueueWords) + 1;
inline constexpr uint32_t kSharingWordsMax =
    kSessionWordsMax - limits::kVars + limits::kSharingVars + amount_var::kCount;
static_assert(kSharingWordsMax + role_words(Role::kClaim) <= kSessionWordsMax);

// Due times are stored like this, so that untouched memory means never.
constexpr uint64_t urgency(int64_t due_ns) { return static_cast<uint64_t>(kNever - due_ns); }
constexpr int64_t due_of(uint64_t urgency) { return kNever - static_cast<int64_t>(urgency); }

// When a timer of `ms` that starts now is due.
constexpr int64_t due_after(int64_t now_ns, int64_t ms) {
  if (ms > kNever / kNsPerMs) return kNever;
  return arithmetic::add(now_ns, arithmetic::max<int64_t>(ms, 1) * kNsPerMs);
}

AGENTGPU_LANE void restart_timeout(Session& session, const StateEntry& state, int64_t now_ns) {
  session.timeout_ns = due_after(now_ns, delivery_timeout_ms(session, state));
}

}  // namespace agentgpu::device
