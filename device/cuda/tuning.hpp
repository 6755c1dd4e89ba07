// Options whose effect on speed only a real GPU can show. None changes a decision, and the CPU engine ignores
// them.
#pragma once

namespace agentgpu::device {

struct Tuning {
  bool short_rounds;     // One warp makes a round of few inputs, without the block's barriers.
  bool fetch_records;    // All of a session's record is asked for as soon as it is found.
  bool shared_programs;  // The programs' tables are in shared memory, as far as they fit.
  bool joined_writes;    // Four lanes write each other's decisions, so that each goes out in one piece.
};
inline constexpr Tuning kDefaultTuning{true, true, true, true};

}  // namespace agentgpu::device
