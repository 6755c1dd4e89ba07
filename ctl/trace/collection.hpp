// Gathers what all the files say, since any of them may hold a session's start or another record of a call.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string_view>
#include <vector>

#include "ctl/trace/conversations.hpp"
#include "ctl/trace/names.hpp"
#include "ctl/trace/notes.hpp"
#include "ctl/trace/observation.hpp"
#include "ctl/trace/output.hpp"
#include "ctl/trace/trace.hpp"

namespace agentgpu::ctl::trace {

// A model call as one JSON record tells it.
struct CallRecord {
  uint32_t session = 0;
  uint64_t id = 0;
  uint64_t parent = 0;
  std::optional<int64_t> start_ns{};
  std::optional<int64_t> end_ns{};
  std::string_view response_id{};
  std::optional<uint32_t> input_tokens{};
  std::optional<uint32_t> output_tokens{};
  Output output{};
};

// A span of any kind. Unless it is a model call, only the ids and the start of `call` matter.
struct SpanRecord {
  Role role;
  Value trace_id;
  std::string_view conversation;  // Or empty.
  CallRecord call{};              // Without its session.
};

// Whatever adds to it may throw `BadRecord`.
class Collection {
 public:
  Sessions& sessions() { return sessions_; }
  Notes& notes() { return notes_; }

  // The session had started by then.
  void note_start(uint32_t session, int64_t time_ns);

  void add_span(const SpanRecord& span);
  // For all the calls of the trace that name no other.
  void add_conversation(uint32_t trace, std::string_view name);
  void add_call(const CallRecord& call);
  void add_log(uint32_t session, uint64_t span, const Output& output, std::optional<uint32_t> input_tokens,
               std::optional<uint32_t> output_tokens);
  void add_row(uint32_t file, std::string_view session, const Call& call);

  // Gives each call once, by session and then time, and leaves nothing behind. Returns how many.
  uint64_t drain(const CallVisitor& visit);

 private:
  void check_room() const;
  void add(Observation observation, std::string_view route, uint32_t tool_calls);

  void regroup();
  uint64_t emit(Slice<Observation> observations, uint32_t session, const CallVisitor& visit);
  [[nodiscard]] Call call_of(const Observation& observation) const;

  Sessions sessions_;
  std::vector<int64_t> starts_ns_;  // By session.
  Names outcomes_;                  // Each is a count of tool calls in four bytes, then a route.
  std::deque<Observation> observations_;
  std::deque<Link> links_;
  Conversations conversations_;
  Notes notes_;
};

}  // namespace agentgpu::ctl::trace
