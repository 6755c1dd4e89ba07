// What a journal's blocks hold. This is a stored format: docs/reference/journal-format.md describes it.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>

#include "device/sessions/session.hpp"

namespace agentgpu::core::record {

// A record starts with 32 bits: `bytes that follow << 8 | kind`. A key is followed by its
// namespace's byte, and each list of numbers is packed.
enum class Kind : uint8_t {
  kClock = 1,  // ClockField. The sessions that follow are relative to it.
  kSession,    // 32 bits of place, a byte of length and the key's text, key, SessionField, and its words.
  kErasure,    // Key.
  kLease,      // Key, LeaseField.
  kSpace,      // Its number, and its name.
  kProgram,    // ProgramField, and its text.
  kClient,     // ClientField, and then the number of shards that it has rings with.
  kRings,      // RingsField, and eight numbers for each decision slot.
  kDeparture,  // The client's handle.
  kWhole,      // This file needs no earlier one.
  kStart,      // A daemon has started, so places mean something else from here on. First in its block.
  kSpent,      // A `rings_name`, and the words of a `SlotSet`. It holds until the next kRings of that name.
  kName,       // NameField, and its text. The last one of a name wins.
  kVersion,    // VersionField. One follows each kProgram.
  kStep,       // Key, StepField, and one list of its rules' ranks and its event's fields.
  kMark,       // MarkField: the payload store that goes with the journal. The last one wins.
  kShape,    // ShapeField, its rules' ranks, and the numbers of its vars. Each block numbers its own from 0.
  kChanges,  // For each: ChangeField, and one list of its event's fields, its vars and its other words.
};
inline constexpr size_t kHeadBytes = 4;
inline constexpr size_t kKeyBytes = sizeof(shm::Key) + 1;

enum ClockField : uint8_t { kNowNs, kWallNs, kLastRun, kClockFields };
enum MarkField : uint8_t { kFolder, kDaemonStart, kStoreCommits, kMarkFields };
enum SessionField : uint8_t {
  kState,
  kRunsAgo,
  kAgeNs,
  kTimeout,
  kDeadline,
  kSeq,
  kCall,
  kHistory,
  kOwner,
  kOwnerTag,
  kCount,
  kPending,
  kFlags,
  kFault,
  kNextCopy,
  kWords,
  kSessionFields
};
enum LeaseField : uint8_t { kLeaseRun, kLeaseCall, kIndex, kWorker, kPlaces, kLeaseFields };
enum ProgramField : uint8_t { kProgramSpace, kFirstState, kProgramFields };
enum NameField : uint8_t { kNameSpace, kNameNumber, kNameQueue, kUnloaded, kNameFields };
enum VersionField : uint8_t { kVersionState, kVersionNumber /* 0 once it is freed */, kVersionFields };
enum StepField : uint8_t {
  kCause,
  kStatus,
  kReason,
  kStepRunsAgo,
  kFromState,  // These two are 1 higher than elsewhere, and 0 for none.
  kToState,
  kInputName,
  kSubject,
  kAnsweredCall,
  kAnsweredIndex,
  kIssuedCall,
  kRuleCount,
  kFieldCount,
  kStepFields
};
enum ShapeField : uint8_t {
  kShapeCause,
  kShapeReason,
  kShapeFrom,
  kShapeTo,
  kShapeName,
  kShapeFlags,
  kEnters,
  kAnswers,
  kBringsSeq,
  kShapeRules,
  kEventFields,
  kChangedVars,
  kOtherWords,
  kShapeFields
};
enum ChangeField : uint8_t {
  kShapeNumber,
  kChangeRunsAgo,
  kFollows,  // The session's kHistory before the step.
  kChangeCall,
  kChangeCount,
  kChangePending,
  kChangeIndex,
  kChangeTimeout,
  kChangeSeq,
  kChangeFields
};
enum ClientField : uint8_t { kLayout, kClientHandle, kClientSpace, kId, kClientFields };
enum RingsField : uint8_t {
  kRingsName,
  kInputHead,
  kDecisionHead,
  kDecisionTail,
  kQueue,
  kCapacity,
  kSlots,
  kRingsFields
};

inline constexpr auto kLastCause = static_cast<int64_t>(shm::Cause::kWake);

constexpr int64_t rings_name(uint32_t handle, uint32_t shard) { return int64_t{shard} << 32 | handle; }

// A session's flags are stored as they are. The others are worked out again.
using Flag = device::Session::Flag;
static_assert(Flag::kFinal == 2 && Flag::kKeep == 4 && Flag::kHasSeq == 8 && Flag::kUnseen == 16 &&
              Flag::kDelivered == 32 && Flag::kOwesNotice == 64 && Flag::kWideArgs == 256 &&
              Flag::kNoticeOfTimer == 512 && Flag::kAging == 1024 && Flag::kTellsClose == 8192 &&
              Flag::kIdle == 32768);
inline constexpr uint32_t kStoredFlags = 0xA77E;

// A session's fault is stored by its place here.
inline constexpr std::array kFaults{shm::Reason::kNone, shm::Reason::kTooManyMoves,
                                    shm::Reason::kTooManyCopies, shm::Reason::kTooManyCalls};

// Consecutive decisions mostly differ only in their key. So each of a slot's other words is stored as its XOR
// with the slot before. The same function decodes it.
constexpr shm::DecisionSlot differ(const shm::DecisionSlot& own, const shm::DecisionSlot& before) {
  shm::DecisionSlot slot = own;
  for (size_t i = sizeof(shm::Key) / 8; i < slot.words.size(); ++i) slot.words[i] ^= before.words[i];
  return slot;
}

// A year short of the end of the clock.
inline constexpr int64_t kNowNsMax = device::kNever - (int64_t{1} << 55);

// A due time is its distance from the clock, with 0 set aside for never.
constexpr int64_t from_due(int64_t due_ns, int64_t now_ns) {
  return due_ns == device::kNever ? 0 : due_ns - now_ns + (due_ns >= now_ns ? 1 : 0);
}
constexpr int64_t to_due(int64_t stored, int64_t now_ns) {
  return stored == 0 ? device::kNever : arithmetic::add(now_ns, stored - (stored > 0 ? 1 : 0));
}

}  // namespace agentgpu::core::record
