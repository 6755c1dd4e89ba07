#include "ctl/trace/conversations.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

namespace agentgpu::ctl::trace {

void Conversations::add_to_trace(uint32_t trace, uint32_t conversation, int64_t start_ns) {
  groups_.resize(std::max({groups_.size(), size_t{trace} + 1, size_t{conversation} + 1}));
  groups_[conversation].is_conversation = true;
  Group& group = groups_[trace];
  if (group.earliest != kNone && group.earliest_ns <= start_ns) return;
  group.earliest = conversation;
  group.earliest_ns = start_ns;
}

void Conversations::add_to_span(uint32_t trace, uint64_t span, uint32_t conversation) {
  spans_.push_back({trace, conversation, span});
}

uint32_t Conversations::conversation_of(const Observation& call) const {
  if (call.origin == Origin::kRow || groups_[call.session].earliest == kNone) return call.session;
  for (const uint64_t id : {call.id, call.parent}) {
    const auto span = std::partition_point(spans_.begin(), spans_.end(), [&](const Span& one) {
      return std::pair(one.trace, one.id) < std::pair(call.session, id);
    });
    if (span != spans_.end() && span->trace == call.session && span->id == id) return span->conversation;
  }
  return groups_[call.session].earliest;
}

void Conversations::regroup(std::deque<Observation>& calls, std::vector<int64_t>& starts_ns) {
  for (const Observation& call : calls) groups_.resize(std::max(groups_.size(), size_t{call.session} + 1));
  starts_ns.resize(std::max(starts_ns.size(), groups_.size()), INT64_MAX);
  std::sort(spans_.begin(), spans_.end(), [](const Span& a, const Span& b) {
    return std::tie(a.trace, a.id, a.conversation) < std::tie(b.trace, b.id, b.conversation);
  });

  const auto include = [](uint32_t& only, uint32_t one) {
    only = only == kNone || only == one ? one : kSeveral;
  };
  for (const Observation& call : calls) {
    const uint32_t conversation = conversation_of(call);
    include(groups_[call.session].conversation, conversation);
    include(groups_[conversation].trace, call.session);
  }

  for (Observation& call : calls) {
    const uint32_t conversation = conversation_of(call);
    const bool is_whole_trace = groups_[call.session].conversation == conversation;
    if (is_whole_trace && groups_[conversation].trace == call.session) continue;
    const int64_t start_ns = is_whole_trace ? starts_ns[call.session] : call.start_ns();
    if (call.origin == Origin::kTimed) starts_ns[conversation] = std::min(starts_ns[conversation], start_ns);
    call.session = conversation;
  }
  spans_.clear();
}

bool Conversations::is_absorbed(uint32_t session) const {
  if (session >= groups_.size()) return false;
  return groups_[session].is_conversation || groups_[session].conversation != kNone;
}

}  // namespace agentgpu::ctl::trace
