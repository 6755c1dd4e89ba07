// What clients send and what they hear.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tests/oracle/program.hpp"

namespace oracle {

using Client = int;

// The model numbers its runs 1, 2, ... in the order of the opens that it applied. An engine has its own
// numbers, which a harness learns from the decisions on those opens. This one is never a run.
inline constexpr uint64_t kNoSuchRun = uint64_t{1} << 40;

// An amount that a harness has opened in another namespace.
inline constexpr uint64_t kForeignRun = uint64_t{1} << 30;

// What stands for a run in a claim's vars. No other value comes near, so a harness can put the engine's
// number in its place. For the same reason, no expression may read such a var.
inline constexpr int64_t kAmountsBase = 0x5A5A'5A5A'0000'0000;
constexpr int64_t amount_of(uint64_t run) { return kAmountsBase + static_cast<int64_t>(run); }

enum class Kind : uint8_t { kOpen, kEvent, kResume, kClose, kDisown };

struct Input {
  Kind kind = Kind::kEvent;
  std::string session = {};             // The key's text.
  std::string name = {};                // The program to open, or the event.
  std::vector<NamedValue> values = {};  // The vars to override, or the fields. No name comes twice.
  bool keep = false;                    // Only in an open.
  bool tell_close = false;              // Only in an open or a resume.
  uint64_t run = 0;                     // 0 is none. Never in an open.
  uint32_t call = 0;                    // 0 is none. This and the next two are only in an event.
  uint32_t index = 0;
  std::optional<int64_t> seq = {};
  uint32_t tag = 0;

  bool operator==(const Input&) const = default;
};

enum class Status : uint8_t { kApplied, kTimer, kDuplicate, kStale, kIgnored, kRefused };

enum class Reason : uint8_t {
  kNone,
  // Of a refusal.
  kNoSession,
  kUnknownProgram,
  kUnknownEvent,
  kUnknownField,
  kUnknownVar,
  kIndexOutOfRange,
  // Of a fault: only in the decisions on the step that faulted, and not after `goto = "faulted"`.
  kTooManyMoves,
  kTooManyCopies,
  // Of a refusal again.
  kNotShared,
};

struct Call {
  uint32_t id = 0;
  std::string effect = {};
  uint32_t count = 0;
  Values args = {};
  bool elsewhere = false;
  bool redelivered = false;
  std::vector<uint32_t> open_indexes = {};  // Ascending. Empty except in the answer to a resume.

  bool operator==(const Call&) const = default;
};

// A refusal has only `session`, `tag`, `status`, `reason` and `subject`. An applied close has only
// `session`, `tag`, `run` and `status`, and the owner's copy also `notice`.
struct Decision {
  std::string session = {};
  uint32_t tag = 0;  // The input's. A notice has that of the open or resume that made the owner.
  uint64_t run = 0;  // The session's, even if the input named another.
  Status status = Status::kApplied;
  Reason reason = Reason::kNone;
  std::string subject = {};  // The unknown name in a refusal.
  bool notice = false;       // For the owner, about a timer or another client's event or close.
  std::string state = {};
  bool final = false;
  std::optional<Call> call = {};
  std::optional<Values> result = {};
  std::optional<Values> report = {};

  bool operator==(const Decision&) const = default;
};

// In a list of these, only the order among those with the same client and session means anything.
struct Delivery {
  Client client = 0;
  Decision decision = {};

  bool operator==(const Delivery&) const = default;
};

struct Inspection {
  std::string program = {};
  uint32_t version = 0;
  uint64_t run = 0;
  std::string state = {};
  Values vars = {};
  std::optional<Values> report = {};
  int64_t age_ms = 0;
  std::optional<int64_t> timeout_in_ms = {};  // None if it isn't running, or is too long for the clock.
  std::optional<int64_t> deadline_in_ms = {};
  std::optional<int64_t> seq = {};  // The last one applied.
  bool kept = false;
  bool owned = false;

  bool operator==(const Inspection&) const = default;
};

// One line each, with every member that is set.
std::string describe(Status status);
std::string describe(Reason reason);
std::string describe(const Input& input);
std::string describe(const Decision& decision);
std::string describe(const Delivery& delivery);
std::string describe(const Inspection& inspection);

}  // namespace oracle
