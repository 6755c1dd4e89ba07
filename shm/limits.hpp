// Every limit of the product, with its reason.
#pragma once

#include <cstdint>

namespace agentgpu::limits {

// A program.
inline constexpr uint32_t kProgramBytes = 1 << 20;  // Compiling holds up other loads.
inline constexpr uint32_t kNameBytes = 63;          // With its terminator, one cache line.
inline constexpr uint32_t kVars = 96;               // Keeps the record sizes within 64 pools.
inline constexpr uint32_t kEvents = 256;            // Dispatch is a table of states by events.
inline constexpr uint32_t kStates = 1024;           // Likewise.
inline constexpr uint32_t kRules = 4096;            // Bounds the time to compile.
inline constexpr uint32_t kFields = 8;              // An event's; they all fit in three slots.
inline constexpr uint32_t kArgs = 8;                // A call's; they all fit in one slot.
inline constexpr uint32_t kExpressionDepth = 64;    // Bounds the parser's stack and the temporaries.
inline constexpr uint32_t kRoutineWords = 1 << 14;  // Well within what an operand can address.
inline constexpr uint32_t kNeeds = 6;               // A claim's; an event can still name them all.
inline constexpr uint32_t kSharingVars = 48;        // Of an amount or a claim. A round may log thousands.

// A session.
inline constexpr uint32_t kKeyBytes = 200;
inline constexpr uint32_t kCopies = 256;         // Of one call; four words say which are answered.
inline constexpr uint32_t kMoves = 64;           // Automatic ones in a step, so that every step ends.
inline constexpr uint32_t kCalls = 0xFFFF'FFFE;  // Ids are 32 bits, and the last one is never issued.

// A daemon. What programs define is counted over all of their loaded versions.
inline constexpr uint32_t kSessions = 1 << 26;  // A session's place is 6 bits of pool and 26 of slot.
inline constexpr uint32_t kClients = 1024;      // Each one is polled in every round.
inline constexpr uint32_t kShards = 16;         // Each adds 0.8 MB of rings to every client.
inline constexpr uint32_t kNames = 1 << 15;     // A name shares 16 bits of a record with a flag.
inline constexpr uint32_t kVersions = 4096;
inline constexpr uint32_t kLoadedStates = 1 << 18;
inline constexpr uint32_t kRoutes = 1 << 14;       // Each has counters in the status page.
inline constexpr uint32_t kTableBytes = 64 << 20;  // Code and dispatch tables; a load uploads them all.
inline constexpr uint32_t kTextBytes = 64 << 20;   // Of programs; each journal file starts with them all.
inline constexpr uint32_t kSpaces = 256;           // Namespaces. A session has one byte for its own.
inline constexpr uint32_t kQueues = 4096;          // Each has two list heads among 65,536.
inline constexpr uint32_t kCapacity = 0xFFFF;      // A worker's; it travels in 16 bits.
inline constexpr uint32_t kLeases = 1 << 20;       // Copies that workers hold. A smaller table has fewer.
inline constexpr uint32_t kWatches = 16;           // Each is offered every step.
inline constexpr uint32_t kWatchesInSpace = 4;
inline constexpr uint32_t kShownAmounts = 256;  // On the status page, which copies them all if one changes.

// The payload store. A payload's name has at most `kKeyBytes`.
inline constexpr int64_t kPayloadBytes = 256 << 20;  // A client holds one in memory whole.
inline constexpr uint32_t kLabels = 32;              // Of a run, or of a filter of runs.
inline constexpr uint32_t kLabelBytes = 800;         // A name or a value: any 200 characters.
inline constexpr uint32_t kReasonBytes = 1000;
inline constexpr uint32_t kStoreMb = 800 << 10;              // See `store::kPagesMax`.
inline constexpr uint32_t kStoreConnections = 2 * kClients;  // Each may have 3 MiB of frames in the daemon.

// The relay, for each namespace. A watch is one key on one connection.
inline constexpr uint32_t kRelayConnections = 2 * kClients;  // A process has one for each of its two parts.
inline constexpr uint32_t kRelayWatches = 1 << 16;           // Each new announcer is sent all their keys.
inline constexpr uint32_t kRelayDeltaBytes = 1 << 20;        // A connection further behind gets no deltas,
inline constexpr uint32_t kRelayBacklogBytes = 16 << 20;     // and here it is closed. All the keys fit.

// A policy.
inline constexpr uint32_t kCohort = 1024;               // What a GPU's block steps at once.
inline constexpr int64_t kDeadlineNs = 60'000'000'000;  // A departed client is kept for as long.

// A client's rings, in slots. Decisions get more, since the engine also sends some unasked.
inline constexpr uint32_t kInputSlots = 4096;
inline constexpr uint32_t kDecisionSlots = 8192;

static_assert((kInputSlots & (kInputSlots - 1)) == 0 && (kDecisionSlots & (kDecisionSlots - 1)) == 0,
              "ring indexes wrap at 2^32");
static_assert(kCopies % 64 == 0);

}  // namespace agentgpu::limits
