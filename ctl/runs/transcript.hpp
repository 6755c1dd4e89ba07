// What a run, a chat or a flow has done so far, and when. It is read as in
// python/agentgpu/_storage/transcript.py.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agentgpu/agentgpu_runs.hpp"
#include "ctl/runs/daemon_link.hpp"

namespace agentgpu::ctl::runs {

struct Span {
  enum Kind : uint8_t {
    kModel,
    kTool,
    kApproval,
    kLimit,    // A wait for shared limits.
    kFailed,   // An attempt.
    kStopped,  // An attempt that the run did not wait for.
    kBackoff,
    kMore,  // Attempts and waits that are not stored one by one.
    kSleep,
    kReceive
  };
  [[nodiscard]] const char* name() const;
  // It is the step itself, and not an attempt or a wait before it.
  [[nodiscard]] bool is_own() const {
    return kind == kModel || kind == kTool || kind == kSleep || kind == kReceive;
  }

  Kind kind;
  int64_t from_ms, to_ms;
  std::string text = {};
  bool is_open = false;  // It goes on, and `to_ms` is now.
};

struct Call {
  std::string tool, id;
  Record arguments;
};

struct Attachment {
  std::string name, type;  // Empty for an image.
  size_t bytes;
};

// How a run ended that was a step of a flow.
struct NestedEnd {
  std::string key, ending, reason;
};

struct Transcript;

struct Step {
  enum Kind : uint8_t {
    kUser,
    kReply,
    kResult,
    kEnd,
    kSleep,
    kReceive,
    kSignal  // One that no `receive` has taken.
  };
  [[nodiscard]] bool is_wait() const { return kind == kSleep || kind == kReceive; }
  [[nodiscard]] const std::string& shown_text() const { return output ? *output : text; }

  Kind kind;
  int64_t turn = 0;
  int64_t number = 0;     // Of the reply that it is or answers, or of a flow's call. 0 in a history.
  std::string text = {};  // An end's is its reason.
  std::string outcome =
      {};  // A reply's stop, a result's outcome or an ending. While it is under way, its state.
  std::string session = {};       // The key of its session, while it is under way.
  std::vector<Call> calls = {};   // Those that a reply asks for.
  std::optional<Call> call = {};  // The one that a result answers, or that a flow has made.
  std::optional<std::string> answered_by = {};
  agentgpu_usage usage = {};  // Of a reply.
  std::vector<Attachment> attachments = {};
  std::vector<Span> spans = {};  // In order. None in a history, or if an earlier release stored it.
  std::shared_ptr<const Transcript> sub_agent = {};

  // Only in a flow.
  int64_t inside = 0;                      // The number of the step that has made this one,
  int depth = 0;                           // and how many are around it.
  std::string signal = {};                 // Its name.
  Record edits = nullptr;                  // The arguments that its approver has changed.
  std::optional<int64_t> due_ms = {};      // When a wait that is under way ends by itself.
  std::optional<std::string> output = {};  // Of an end: what the function has returned.
  std::optional<NestedEnd> run = {};
  bool is_abandoned = false;  // The flow's code has stopped waiting for it.
  bool is_internal = false;   // An adapter's bookkeeping, which is not counted.
};

struct Transcript {
  std::string key, agent;
  bool is_chat = false;
  bool is_flow = false;
  bool is_under_way = false;
  Labels labels = {};  // Of the latest turn.
  std::vector<Step> steps = {};
  agentgpu_usage usage = {};  // Of all turns.
  bool is_estimated = false;
  std::string gap = {};  // Why the steps end early, if they do.
};

// None if the daemon's store has no run under the key.
std::optional<Transcript> read_transcript(DaemonLink& link, const std::string& key);

// A step of the run or of a sub-agent, and how many steps are around it.
struct NestedStep {
  const Step* step;
  const Transcript* run;
  int depth;
};
std::vector<NestedStep> all_steps(const Transcript& transcript);

}  // namespace agentgpu::ctl::runs
