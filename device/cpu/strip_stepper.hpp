#pragma once

#include <algorithm>

#include "device/cpu/session_prefetch.hpp"
#include "device/cpu/strip.hpp"
#include "device/round/stepper.hpp"

namespace agentgpu::device {

template <typename Team>
class StripStepper {
 public:
  StripStepper(const Shard& shard, bool is_recorded) : shard_(shard), is_recorded_(is_recorded) {}

  // For the steps at these places among a wave's `count`.
  [[gnu::noinline]] void run(const Team& team, uint32_t first, uint32_t size, uint32_t count) const {
    Scratch& scratch = *shard_.scratch;
    Strip strip(shard_, is_recorded_);
    LaneSet interpreted = 0;
    for (uint32_t lane = 0; lane < size; ++lane) {
      if (first + size + lane < count) fetch(scratch.steps[scratch.cohorts[first + size + lane]]);
      Step& step = *(strip.steps[lane] = &scratch.steps[scratch.cohorts[first + lane]]);
      if (stepper().is_interpreted(step)) {
        interpreted |= 1U << lane;
      } else {
        stepper().run(step, strip.frame(lane));
      }
    }
    if (interpreted != 0) interpret(team, strip, interpreted);
  }

 private:
  [[nodiscard]] Stepper<Team> stepper() const { return {shard_, is_recorded_}; }

  void fetch(const Step& step) const {
    if (step.ref == kNoRef) return;
    Hint{step.record, step.ref, record_bytes(step.ref >> shard_.slot_bits) - 1}.fetch_rest<Team, 1>();
    TimerTree<Team>(shard_).prefetch_leaf(step.ref);
  }

  [[gnu::noinline, gnu::flatten]] void interpret(const Team& team, Strip& strip, LaneSet lanes) const {
    PlainStep<Team> plain_step(shard_);
    std::fill_n(&strip.frame(0)[bytecode::kFirstField], limits::kFields * kStripMax, 0);
    LaneSet plain = 0;
    each_lane(lanes, [&](uint32_t lane) {
      Frame<kStripMax> frame = strip.frame(lane);
      const Step& step = *strip.steps[lane];
      frame[bytecode::kProgress] = RuleProgress::before(step.state, step.route).to_word();
      if (plain_step.begin(step, frame)) [[likely]]
        plain |= 1U << lane;
    });
    strip.lanes = plain;
    each_lane(lanes & ~plain, [&](uint32_t lane) {
      if (stepper().begin(*strip.steps[lane], strip.frame(lane))) strip.lanes |= 1U << lane;
    });

    each_lane(is_recorded_ ? strip.lanes : 0,
              [&](uint32_t lane) { StepRecorder<Team>(shard_).prepare(*strip.steps[lane]); });
    team.run_strip(strip);

    // Lanes that ended alike take the same branches.
    LaneSet finished = 0;
    for (const Strip::Ending& ending : std::span(strip.endings).first(strip.ending_count)) {
      const RuleProgress progress = ending.progress;
      const StateEntry state = shard_.tables.states[progress.state];
      each_lane(ending.lanes & plain, [&](uint32_t lane) {
        Frame<kStripMax> frame = strip.frame(lane);
        if (plain_step.finish(*strip.steps[lane], frame, progress, state)) [[likely]]
          finished |= 1U << lane;
      });
    }
    each_lane(is_recorded_ ? lanes : lanes & ~finished, [&](uint32_t lane) {
      stepper().conclude(*strip.steps[lane], strip.frame(lane), (finished >> lane & 1) != 0);
    });
  }

  const Shard& shard_;
  bool is_recorded_;
};

}  // namespace agentgpu::device
