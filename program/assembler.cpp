#include "program/assembler.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace agentgpu::program {
namespace {

using bytecode::Op;
using bytecode::Operand;

bool is_jump(Op op) { return op >= Op::kRequireLess && op <= Op::kRequireNotEqual; }

// Sorted, each once.
std::vector<int64_t> constants_of(const Block& steps) {
  std::vector<int64_t> constants;
  for (const Step& step : steps) {
    for (const Value& value : {step.a, step.b}) {
      if (value.kind == Value::Kind::kConstant) constants.push_back(value.number);
    }
  }
  std::ranges::sort(constants);
  constants.erase(std::unique(constants.begin(), constants.end()), constants.end());
  return constants;
}

}  // namespace

void Assembler::add(const Block& block) {
  if (falls_through_) steps_.insert(steps_.end(), block.begin(), block.end());
}

void Assembler::add_rules(std::span<const RuleCode* const> rules, std::string_view kind) {
  for (size_t position = 0; position < rules.size() && falls_through_; ++position) {
    if (rules[position] == nullptr) continue;
    const RuleCode& rule = *rules[position];
    const size_t next_rule = steps_.size() + rule.guard.size() + rule.action.size();
    for (Step step : rule.guard) {
      if (is_jump(step.op)) step.out.bits = static_cast<uint16_t>(next_rule);
      if (step.b.kind == Value::Kind::kGuardSalt) {
        step.b = Value::salt(fmt::format("{}.{}", kind, position), step.b.number);
      }
      steps_.push_back(step);
    }
    add(rule.action);
    steps_.back().b = {Value::Kind::kRank, static_cast<int64_t>(position)};
    falls_through_ = !rule.guard.empty();
  }
}

std::optional<Routine> Assembler::finish(const Step& last, std::span<const Var> vars) {
  add({last});
  const std::vector<int64_t> constants = constants_of(steps_);
  if (steps_.size() + constants.size() > limits::kRoutineWords) return std::nullopt;

  Routine routine;
  routine.instruction_count = static_cast<uint32_t>(steps_.size());
  const auto place_of_var = [&](size_t number) {
    return Operand::of(vars[number].is_setting ? bytecode::kSetting : bytecode::kVar, vars[number].word);
  };
  const auto operand = [&](Value value) {
    if (value.kind == Value::Kind::kVar) return place_of_var(value.number);
    if (value.kind == Value::Kind::kConstant) {
      const auto rank = std::ranges::lower_bound(constants, value.number) - constants.begin();
      return Operand::of(bytecode::kConstant, routine.instruction_count + static_cast<uint32_t>(rank));
    }
    return value.kind == Value::Kind::kRank ? Operand{static_cast<uint16_t>(value.number)} : place_of(value);
  };
  routine.words.reserve(steps_.size() + constants.size());
  for (const Step& step : steps_) {
    const bool sets_var = step.op < Op::kRequireLess && step.out.space() == bytecode::kVar;
    const Operand out = sets_var ? place_of_var(step.out.offset()) : step.out;
    routine.words.push_back(bytecode::Instruction{step.op, out, operand(step.a), operand(step.b)}.to_word());
  }
  routine.words.insert(routine.words.end(), constants.begin(), constants.end());
  return routine;
}

}  // namespace agentgpu::program
