// Sessions of one program in a harness, which take the same steps together.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "ctl/harness/harness.hpp"
#include "program/program.hpp"

namespace agentgpu::ctl::calibrate {

struct Move {
  using Fields = std::array<int64_t, limits::kFields>;

  uint32_t event = 0;  // An index into `Program::events`.
  uint32_t call = 0;   // That it answers, if any, and which copy.
  uint32_t index = 0;
  std::vector<Fields> variants;  // The sessions take turns at these.
};

// From `open` to the step that is timed: the last move or, with none, the open itself.
struct Path {
  std::string route;  // "state/event" or "open"
  std::vector<Move> moves;
  // By session, a digest of its decisions. Empty if they depend on when the steps run.
  std::vector<uint64_t> expected = {};
};

// One run of a group along a path.
struct Trial {
  int64_t step_ns = 0;           // From submitting the timed step's first input to reading its last decision.
  int64_t whole_ns = 0;          // From the open to there.
  bool has_timer_fired = false;  // In a pause.
  std::vector<uint64_t> digests;
  std::vector<bool> applied;  // Whether the timed step ran a rule, by session.
};

class SessionGroup {
 public:
  // The harness has the program, and room for `limits::kCohort` sessions.
  SessionGroup(harness::Harness& harness, const program::Program& program);

  // Opens `size` sessions, leads them along the path with a pause before each move, and closes them.
  Trial run(const Path& path, uint32_t size, int64_t pause_ns = 0);

  // The parts of `run`. The decisions are valid until the next call.
  std::span<const Decision> open(uint32_t size);
  std::span<const Decision> move(const Move& move, uint32_t size);
  void close(uint32_t size);

  // An index into `Program::states`, or its size if the decision names none.
  [[nodiscard]] size_t state_of(const Decision& decision) const;

 private:
  template <typename MakeInput>
  std::span<const Decision> step(uint32_t size, MakeInput make_input);
  bool pause(int64_t duration_ns);
  void record(std::span<const Decision> decisions, Trial& trial) const;

  harness::Harness& harness_;
  Name program_;
  std::vector<Name> states_;
  std::vector<Name> events_;
  std::vector<std::vector<Name>> fields_;  // By event.
  std::vector<Input> inputs_;
  std::vector<Decision> decisions_ = std::vector<Decision>(limits::kCohort);
  int64_t step_ns_ = 0;
};

}  // namespace agentgpu::ctl::calibrate
