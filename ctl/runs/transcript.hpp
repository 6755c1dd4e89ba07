// What a run or a chat has done so far, and when. It is read as python/agentgpu/_storage/transcript.py does.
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
    kMore  // Attempts and waits that are not stored one by one.
  };
  [[nodiscard]] const char* name() const;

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

struct Transcript;

struct Step {
  enum Kind : uint8_t { kUser, kReply, kResult, kEnd };

  Kind kind;
  int64_t turn = 0;
  int64_t number = 0;     // Of the reply that it is or answers. 0 in a history.
  std::string text = {};  // An end's is its reason.
  std::string outcome =
      {};  // A reply's stop, a result's outcome or an ending. While it is under way, its state.
  std::string session = {};      // The key of its session, while it is under way.
  std::vector<Call> calls = {};  // Those that a reply asks for, or the one that a result answers.
  std::optional<std::string> answered_by = {};
  agentgpu_usage usage = {};  // Of a reply.
  std::vector<Attachment> attachments = {};
  std::vector<Span> spans = {};  // In order. None in a history, or if an earlier release stored it.
  std::shared_ptr<const Transcript> sub_agent = {};
};

struct Transcript {
  std::string key, agent;
  bool is_chat = false;
  bool is_under_way = false;
  Labels labels = {};  // Of the latest turn.
  std::vector<Step> steps = {};
  agentgpu_usage usage = {};  // Of all turns.
  bool is_estimated = false;
  std::string gap = {};  // Why the steps end early, if they do.
};

// None if the daemon's store has no run under the key.
std::optional<Transcript> read_transcript(DaemonLink& link, const std::string& key);

// A step of the run itself, or of a sub-agent that many levels below.
struct NestedStep {
  const Step* step;
  const Transcript* run;
  int depth;
};
std::vector<NestedStep> all_steps(const Transcript& transcript);

}  // namespace agentgpu::ctl::runs
