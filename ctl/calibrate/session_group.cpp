#include "ctl/calibrate/session_group.hpp"

#include <algorithm>
#include <boost/container_hash/hash.hpp>
#include <stdexcept>

namespace agentgpu::ctl::calibrate {

SessionGroup::SessionGroup(harness::Harness& harness, const program::Program& program)
    : harness_(harness), program_(harness.name(program.name)) {
  for (const program::State& state : program.states) states_.push_back(harness.name(state.name));
  for (const program::Event& event : program.events) {
    events_.push_back(harness.name(event.name));
    std::vector<Name>& fields = fields_.emplace_back();
    for (const std::string& field : event.fields) fields.push_back(harness.name(field));
  }
}

Trial SessionGroup::run(const Path& path, uint32_t size, int64_t pause_ns) {
  Trial trial{.digests = std::vector<uint64_t>(size), .applied = std::vector<bool>(size)};
  const int64_t began_ns = harness_.now_ns();
  record(open(size), trial);
  for (const Move& next : path.moves) {
    trial.has_timer_fired = trial.has_timer_fired || !pause(pause_ns);
    record(move(next, size), trial);
  }
  trial.step_ns = step_ns_;
  trial.whole_ns = harness_.now_ns() - began_ns;
  close(size);
  return trial;
}

template <typename MakeInput>
std::span<const Decision> SessionGroup::step(uint32_t size, MakeInput make_input) {
  inputs_.clear();
  for (uint32_t i = 0; i < size; ++i) inputs_.emplace_back(make_input(Session{i, 0})).tag = i;
  const int64_t sent_ns = harness_.now_ns();
  harness::exchange(harness_, 0, inputs_, decisions_);
  step_ns_ = harness_.now_ns() - sent_ns;
  return std::span(decisions_).first(size);
}

std::span<const Decision> SessionGroup::open(uint32_t size) {
  return step(size, [&](Session session) { return agentgpu::open(session, program_); });
}

std::span<const Decision> SessionGroup::move(const Move& move, uint32_t size) {
  std::vector<std::vector<Value>> variants;
  for (const Move::Fields& fields : move.variants) {
    std::vector<Value>& values = variants.emplace_back();
    for (const Name name : fields_[move.event]) values.push_back({name, fields[values.size()]});
  }
  return step(size, [&](Session session) {
    Input input = event(session, events_[move.event], variants[session.low % variants.size()]);
    input.call = move.call;
    input.index = move.index;
    return input;
  });
}

void SessionGroup::close(uint32_t size) { step(size, agentgpu::close); }

size_t SessionGroup::state_of(const Decision& decision) const {
  return std::ranges::find(states_, decision.state) - states_.begin();
}

// Returns false, at once, if a timer moves a session.
bool SessionGroup::pause(int64_t duration_ns) {
  if (duration_ns == 0) return true;
  for (const int64_t until_ns = harness_.now_ns() + duration_ns; harness_.poll(0, decisions_).empty();) {
    if (harness_.now_ns() >= until_ns) return true;
    harness_.wait(until_ns);
  }
  return false;
}

// Run numbers are left out: each daemon has its own.
void SessionGroup::record(std::span<const Decision> decisions, Trial& trial) const {
  for (const Decision& decision : decisions) {
    if (decision.tag >= decisions.size())
      throw std::runtime_error("a decision answers nothing that was sent");
    size_t digest = trial.digests[decision.tag];
    for (const size_t part :
         std::initializer_list<size_t>{decision.session.low, decision.status, decision.reason,
                                       state_of(decision), decision.flags, decision.call, decision.count})
      boost::hash_combine(digest, part);
    boost::hash_range(digest, decision.values, decision.values + decision.value_count);
    trial.digests[decision.tag] = digest;
    trial.applied[decision.tag] = decision.status == AGENTGPU_APPLIED;
  }
}

}  // namespace agentgpu::ctl::calibrate
