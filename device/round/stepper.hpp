// Carries out one step whose route is known: runs its rules, applies them and writes its decision.
#pragma once

#include "device/observe/step_recorder.hpp"
#include "device/round/plain_step.hpp"
#include "device/round/publisher.hpp"
#include "device/rules/interpreter.hpp"
#include "generated/compiled_routes.hpp"

namespace agentgpu::device {

template <typename Team>
class Stepper {
 public:
  using Frame = Transition<Team>::Frame;

  AGENTGPU_LANE Stepper(const Shard& shard, bool is_recorded) : shard_(shard), is_recorded_(is_recorded) {}

  // For the step at this place among its wave's cohorts.
  AGENTGPU_LANE void run(uint32_t at) const {
    Scratch& scratch = *shard_.scratch;
    run(scratch.steps[scratch.cohorts[at]], Frame(&scratch.frames[at % kFrameStride<Team>]));
  }

  // Each part has one caller, since a kernel inlines them all.
  AGENTGPU_LANE void run(Step& step, Frame frame) const {
    const uint32_t program = compiled_program(step);
    Registers registers;
    PlainStep<Team> plain(shard_);
    const bool is_plain = program != 0 && plain.begin(step, registers);
    bool is_finished = false;
    if (is_plain || begin(step, frame)) {
      if (is_recorded_) StepRecorder<Team>(shard_).prepare(step);
      if (program == 0) {
        interpret(step, frame);
      } else {
        if (!is_plain) registers.load<0, bytecode::kFirstArg>(frame);
        // No rule changes the fields, and a kernel has no registers to keep them in until the end.
        if (is_plain && is_recorded_) registers.store<0, bytecode::kFirstArg>(frame);
        const int64_t* const settings = is_plain ? settings_of(shard_.pools, plain.header(step))
                                                 : settings_of(shard_.pools, step.session());
        const RuleProgress progress = run_compiled(step, settings, registers, frame);
        is_finished =
            is_plain && plain.finish(step, registers, progress, shard_.tables.states[progress.state]);
        if (is_finished && !is_recorded_) [[likely]]
          return;
        registers.store<bytecode::kPending, bytecode::kIndex>(frame);
        registers.store<bytecode::kTimeoutMs, bytecode::kFirstField>(frame);
        registers.store<bytecode::kFirstArg, bytecode::kFirstTemporary>(frame);
        frame[bytecode::kProgress] = progress.to_word();
      }
    }
    conclude(step, frame, is_finished);
  }

  [[nodiscard]] AGENTGPU_LANE bool is_interpreted(const Step& step) const {
    return step.route != 0 && compiled_program(step) == 0;
  }

  // Returns whether the step has rules to run.
  AGENTGPU_RARE bool begin(Step& step, Frame frame) const {
    if (step.outcome != Outcome::kNoMatch) return false;
    for (uint32_t i = 0; i < limits::kFields; ++i) frame[bytecode::kFirstField + i] = 0;
    return Transition<Team>(shard_).begin(step, *step.input, frame);
  }

  // After the rules. Of a step that `PlainStep` has finished, only the record is left to make.
  AGENTGPU_RARE void conclude(Step& step, Frame frame, bool is_finished) const {
    const shm::InputSlot& input = *step.input;
    if (!is_finished) {
      if (step.kind == Step::Kind::kSkip || step.outcome == Outcome::kAwaitsRecord) return;
      if (step.outcome == Outcome::kNoMatch) {
        mark<Mark::kGeneralPath>();
        Transition<Team>(shard_).apply(step, input, frame);
      }
      Publisher<Team>(shard_).publish(step, input);
    }
    if (is_recorded_) StepRecorder<Team>(shard_).record(step, input, frame);
  }

 private:
  // 0 if the step has no rules, or they are to be interpreted.
  [[nodiscard]] AGENTGPU_LANE uint32_t compiled_program(const Step& step) const {
    return step.route != 0 ? shard_.tables.states[step.state].compiled_program : 0;
  }

  AGENTGPU_LANE void interpret(Step& step, Frame frame) const {
    Session& session = step.session();
    ScalarRunner<kFrameStride<Team>>::run(shard_.tables, frame, session, settings_of(shard_.pools, session),
                                          is_recorded_);
  }

  AGENTGPU_LANE RuleProgress run_compiled(const Step& step, const int64_t* settings, Registers& registers,
                                          Frame frame) const {
    mark<Mark::kCompiledRoute>();
    const StateEntry& state = shard_.tables.states[step.state];
    const uint32_t first_state = state.first_state;
    Session& session = step.session();
    const auto note_rule = [&](uint32_t moves, int64_t rank) {
      if (is_recorded_ && moves < bytecode::kTrailRules) frame[bytecode::kFirstRule + moves] = rank;
    };
    RuleProgress progress = compiled::run(state.compiled_program, shard_.tables.compiled_routes[step.route],
                                          step.state - first_state, session, settings, registers, note_rule,
                                          [](RuleProgress end, const StateEntry& /*shape*/) { return end; });
    progress.state += first_state;
    return progress;
  }

  const Shard& shard_;
  bool is_recorded_;
};

}  // namespace agentgpu::device
