// What `Stepper` does, for a strip of steps. The plain ones go by `FastPath`, and the rest one by one.
#pragma once

#include <algorithm>

#include "device/cpu/fast_path.hpp"
#include "device/round/stepper.hpp"

namespace agentgpu::device {

template <typename Team>
class StripStepper {
 public:
  StripStepper(const Shard& shard, bool is_recorded) : shard_(shard), is_recorded_(is_recorded) {}

  // For the steps at these places among a wave's `count`.
  [[gnu::noinline]] void run(const Team& team, uint32_t first, uint32_t size, uint32_t count) const {
    const Scratch& scratch = *shard_.scratch;
    std::array<Hint, kStripMax> next;
    const uint32_t next_size = std::min(size, count - first - size);
    for (uint32_t lane = 0; lane < next_size; ++lane) {
      const Step& step = scratch.steps[scratch.cohorts[first + size + lane]];
      if (step.ref == kNoRef) continue;
      next[lane] = {step.record, step.ref, record_bytes(step.ref >> shard_.slot_bits) - 1};
      TimerTree<Team>(shard_).prefetch_leaf(step.ref);
    }

    const FastPath<Team> fast_path(shard_);
    Strip strip(shard_, {SessionPrefetcher<Team>(shard_).share(first, size), {next.data(), next_size}},
                is_recorded_);
    std::fill_n(&strip.frame(0)[bytecode::kFirstField], limits::kFields * kStripMax, 0);
    const LaneSet plain = strip.lanes =
        fast_path.begin(strip, std::span(scratch.cohorts).subspan(first, size));
    each_lane(first_lanes(size) & ~plain, [&](uint32_t lane) {
      Step& step = *strip.steps[lane];
      if (Transition<Team>(shard_).begin(step, *step.input, strip.frame(lane))) strip.lanes |= 1U << lane;
    });

    team.run_strip(strip);

    LaneSet done = 0;
    for (const Strip::Ending& ending : std::span(strip.endings).first(strip.ending_count))
      done |= fast_path.finish(strip, ending.lanes & plain, ending.progress);
    if (is_recorded_) each_lane(done, [&](uint32_t lane) { record(*strip.steps[lane], strip.frame(lane)); });
    each_lane(first_lanes(size) & ~done, [&](uint32_t lane) {
      strip.fetches.after_rules(lane);
      Stepper<Team>(shard_, is_recorded_).finish(*strip.steps[lane], strip.frame(lane));
    });
  }

 private:
  void record(const Step& step, Frame<kStripMax> frame) const {
    ChangeLogWriter<Team>(shard_).note_change(step.ref);
    StepRecorder<Team>(shard_).record(step, *step.input, frame);
  }

  const Shard& shard_;
  bool is_recorded_;
};

}  // namespace agentgpu::device
