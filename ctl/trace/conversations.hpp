// A session is a trace, unless the ids of conversations join several traces or divide one.
#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "ctl/trace/observation.hpp"

namespace agentgpu::ctl::trace {

// Traces and conversations both have the numbers that `Sessions` gives.
class Conversations {
 public:
  [[nodiscard]] bool empty() const { return groups_.empty(); }
  [[nodiscard]] size_t spans() const { return spans_.size(); }

  // A trace's earliest conversation is that of its calls which name none.
  void add_to_trace(uint32_t trace, uint32_t conversation, int64_t start_ns);
  // For a call, or for a span that may be a call's parent.
  void add_to_span(uint32_t trace, uint64_t span, uint32_t conversation);

  // Moves calls from their traces to their conversations, and brings those sessions' starts up to date.
  // Afterwards a span's id no longer tells it from the others of its session.
  void regroup(std::deque<Observation>& calls, std::vector<int64_t>& starts_ns);

  // It has no calls only because they are in another session.
  [[nodiscard]] bool is_absorbed(uint32_t session) const;

 private:
  static constexpr uint32_t kNone = UINT32_MAX;
  static constexpr uint32_t kSeveral = UINT32_MAX - 1;

  struct Span {
    uint32_t trace;
    uint32_t conversation;
    uint64_t id;
  };

  struct Group {
    int64_t earliest_ns = INT64_MAX;
    uint32_t earliest = kNone;
    uint32_t conversation = kNone;  // Of its calls, as a trace.
    uint32_t trace = kNone;         // Of its calls, as a conversation.
    bool is_conversation = false;
  };

  [[nodiscard]] uint32_t conversation_of(const Observation& call) const;

  std::vector<Group> groups_;  // By session.
  std::deque<Span> spans_;
};

}  // namespace agentgpu::ctl::trace
