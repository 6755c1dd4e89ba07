// Carries out one step whose route is known: runs its rules, applies them and writes its decision.
#pragma once

#include "device/observe/step_recorder.hpp"
#include "device/round/publisher.hpp"
#include "device/rules/interpreter.hpp"

namespace agentgpu::device {

template <typename Team>
class Stepper {
 public:
  using Frame = Transition<Team>::Frame;

  AGENTGPU_LANE Stepper(const Shard& shard, bool is_recorded) : shard_(shard), is_recorded_(is_recorded) {}

  // For the step at this place among its wave's cohorts.
  AGENTGPU_LANE void run(uint32_t at) const {
    Scratch& scratch = *shard_.scratch;
    Step& step = scratch.steps[scratch.cohorts[at]];
    const Frame frame(&scratch.frames[at % kFrameStride<Team>]);
    for (uint32_t i = 0; i < limits::kFields; ++i) frame[bytecode::kFirstField + i] = 0;
    if (Transition<Team>(shard_).begin(step, *step.input, frame))
      ScalarRunner<kFrameStride<Team>>::run(shard_.tables, frame, step.session(),
                                            settings_of(shard_.pools, step.session()), is_recorded_);
    finish(step, frame);
  }

  AGENTGPU_LANE void finish(Step& step, Frame frame) const {
    const shm::InputSlot& input = *step.input;
    if (step.outcome == Outcome::kNoMatch) {
      mark<Mark::kGeneralPath>();
      Transition<Team>(shard_).apply(step, input, frame);
    } else if (step.kind == Step::Kind::kSkip || step.outcome == Outcome::kAwaitsRecord) {
      return;
    }
    Publisher<Team>(shard_).publish(step, input);
    if (is_recorded_) StepRecorder<Team>(shard_).record(step, input, frame);
  }

 private:
  const Shard& shard_;
  bool is_recorded_;
};

}  // namespace agentgpu::device
