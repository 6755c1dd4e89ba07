#include "program/compile.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "program/assembler.hpp"
#include "program/compile_error.hpp"
#include "program/parser.hpp"
#include "program/roles.hpp"
#include "program/source.hpp"
#include "program/suggest.hpp"
#include "program/verify.hpp"

namespace agentgpu::program {
namespace {

using bytecode::Op;
using Rules = std::vector<const RuleCode*>;

// A global rule is assembled again for each state with rules of its own for that event, so a short text
// can make much code. This bounds the time to compile, and one program's share of the daemon.
constexpr size_t kAssembledBytes = limits::kTableBytes / 4;

// The declared names of one kind, by number.
class Declared {
 public:
  explicit Declared(std::string_view kind) : kind_(kind) {}

  void add(std::string_view name) { names_.push_back(name); }

  [[nodiscard]] size_t number_of(const source::Text& name) const {
    const auto found = std::ranges::find(names_, name.text);
    if (found != names_.end()) return found - names_.begin();
    std::string advice = suggest(name.text, names_);
    if (advice.empty()) advice = fmt::format("; it is not declared in [{}s]", kind_);
    refuse(name.line, "unknown {} {}{}", kind_, quote(name.text), advice);
  }

 private:
  std::string_view kind_;
  std::vector<std::string_view> names_;
};

// The rules of a state, or the global ones.
struct RuleSet {
  std::vector<Rules> on;  // By event number.
  Rules automatic;
  VarSet set_while_staying;  // By the rules without `goto`.
  uint32_t line = 1;
};

// No automatic rule matched when the session came to rest. So after a rule that stays, only those need
// another try whose guards can have changed.
Rules worth_retrying(Rules automatic, const VarSet& changed) {
  for (const RuleCode*& rule : automatic) {
    if (rule != nullptr && rule->guard_is_steady && (rule->guard_reads & changed).none()) rule = nullptr;
  }
  return automatic;
}

std::vector<Var> placed_vars(const source::File& file) {
  std::set<std::string_view> set_by_rules;
  const auto add = [&](const std::vector<source::Rule>& rules) {
    for (const source::Rule& rule : rules) {
      for (const source::Binding& one : rule.set) set_by_rules.insert(one.name.text);
    }
  };
  add(file.rules);
  for (const source::State& state : file.states) add(state.rules);

  const std::vector<Var> built_in = built_in_vars(file.role);
  for (const Var& var : built_in) set_by_rules.insert(var.name);
  for (const source::Need& need : file.needs) set_by_rules.insert(need.used.text);

  std::vector<Var> vars = file.vars;
  uint8_t settings = 0;
  uint8_t others = 0;
  for (Var& var : vars) {
    var.is_setting = !set_by_rules.contains(var.name);
    var.word = var.is_setting ? settings++ : others++;
  }
  return vars;
}

class Compiler {
 public:
  explicit Compiler(const source::File& file) : file_(file) {
    program_.name = file.name;
    program_.vars = placed_vars(file);
    program_.events = file.events;
    program_.has_deadline = file.deadline.has_value();
    program_.role = file.role;
    for (size_t number = 0; number < bytecode::kBuiltinEvents; ++number) {
      events_.push_back({std::string(event_name(program_, number)), {}});
    }
    events_.insert(events_.end(), file.events.begin(), file.events.end());
    for (const Var& var : file.vars) var_names_.add(var.name);
    for (const Event& event : events_) event_names_.add(event.name);
    for (const source::State& state : file.states) state_names_.add(state.name.text);
  }

  Program compile() && {
    program_.open = compile_open();
    global_ = compile_rules(file_.rules);
    compile_role();
    for (size_t event = 0; event < events_.size(); ++event)
      global_on_.push_back(compile_on(global_, {}, event));
    for (const source::State& state : file_.states) program_.states.push_back(compile_state(state));
    if (file_.deadline && !has_deadline_rule_) {
      refuse(file_.deadline->line, R"(the program has a deadline but no rule with on = "deadline")");
    }
    check_slips();
    return std::move(program_);
  }

 private:
  // The scheduler changes the built-in vars between steps, so any rule that stays may find them changed.
  void compile_role() {
    if (file_.role == device::Role::kNone) return;
    if (global_.on[bytecode::kDeadlineEvent].empty())
      refuse(file_.role_line, R"(an amount or a claim needs a rule in [[rules]] with on = "wake")");
    for (size_t var = built_in_vars(file_.role).size(); var-- > 0;) global_.set_while_staying.set(var);
    for (std::set<size_t> used_vars; const source::Need& need : file_.needs) {
      const size_t used = var_names_.number_of(need.used);
      if (used < device::claim_var::kCount)
        refuse(need.used.line, "a need's 'used' must be one of your own vars, not {}", quote(need.used.text));
      if (!used_vars.insert(used).second)
        refuse(need.used.line, "each need must have its own 'used', but two have {}", quote(need.used.text));
      global_.set_while_staying.set(used);
      program_.needs.push_back(
          {setting_word(need.amount), setting_word(need.size), program_.vars[used].word});
    }
  }

  [[nodiscard]] uint8_t setting_word(const source::Text& name) const {
    const Var& var = program_.vars[var_names_.number_of(name)];
    if (!var.is_setting)
      refuse(name.line, "a need's 'amount' and 'size' must not change, but {} can", quote(name.text));
    return var.word;
  }

  // Two slips that TOML turns into a valid program with a rule that never runs.
  void check_slips() const {
    const auto var = std::ranges::find(file_.vars, "deadline", &Var::name);
    if (has_deadline_rule_ && !file_.deadline && file_.role == device::Role::kNone &&
        var != file_.vars.end()) {
      refuse(1, "'deadline' is a var here, so that event never fires; move it above the first [table]");
    }
    std::set<std::string_view> entered{file_.start.text};
    const auto add_targets = [&](const std::vector<source::Rule>& rules) {
      for (const source::Rule& rule : rules) {
        if (rule.target) entered.insert(rule.target->text);
      }
    };
    add_targets(file_.rules);
    for (const source::State& state : file_.states) add_targets(state.rules);
    for (const source::State& state : file_.states) {
      const bool is_only_a_header =
          state.effect.empty() && !state.rules.empty() && state.rules.front().line == state.name.line;
      if (!is_only_a_header || entered.contains(state.name.text)) continue;
      if (const std::string advice = suggest(state.name.text, entered); !advice.empty()) {
        refuse(state.name.line, "rules for unknown state {}{}", quote(state.name.text), advice);
      }
    }
  }
  [[nodiscard]] Expression expression(const source::Text& text, std::string place,
                                      Scope::Zeros zeros = Scope::Zeros::kNone) const {
    return parse(text, {file_.vars, nullptr, std::move(place), zeros});
  }

  [[nodiscard]] Step go_to(const source::Text& state) const {
    return {Op::kGoto, {static_cast<uint16_t>(state_names_.number_of(state))}};
  }

  RoutineId finish(Assembler& assembler, const Step& last, uint32_t line) {
    std::optional<Routine> routine = assembler.finish(last, program_.vars);
    if (!routine) {
      refuse(line, "these rules are too long: a routine is limited to {} instructions and constants",
             limits::kRoutineWords);
    }
    assembled_bytes_ += routine->words.size() * sizeof(int64_t);
    if (assembled_bytes_ > kAssembledBytes) {
      refuse(line,
             "the program passes the limit of {} MiB of code; global rules count again for each state "
             "that has its own rules for the same event",
             kAssembledBytes >> 20U);
    }
    const auto [entry, is_new] = ids_.try_emplace(routine->words, program_.routines.size());
    if (is_new) program_.routines.push_back(*std::move(routine));
    return entry->second;
  }

  RoutineId compile_open() {
    Block block;
    if (file_.deadline) {
      emit_assignment(block, {Value::frame(bytecode::kDeadlineMs),
                              expression(*file_.deadline, "deadline", Scope::Zeros::kAll)});
    }
    Assembler assembler;
    assembler.add(block);
    return finish(assembler, go_to(file_.start), file_.deadline.value_or(file_.start).line);
  }

  [[nodiscard]] Block compile_action(const source::Rule& rule, const Event* event) const {
    std::vector<Assignment> assignments;
    for (const auto& [name, text] : rule.set) {
      if (is_builtin_name(name.text) || file_.vars[var_names_.number_of(name)].is_kept)
        refuse(name.line, "{} is built in and can't be set", quote(name.text));
      assignments.push_back(
          {Value::var(var_names_.number_of(name)), parse(text, {file_.vars, event, "set." + name.text})});
    }
    Block block;
    if (!rule.on) block.push_back({Op::kCountMove});
    emit_parallel(block, std::move(assignments));
    block.push_back(rule.target ? go_to(*rule.target) : Step{Op::kStay});
    return block;
  }

  // Null if the rule can never match.
  const RuleCode* compile_rule(const source::Rule& rule, const Event* event) {
    Expression guard = parse(rule.when.value_or(source::Text{"true", rule.line}), {file_.vars, event, ""});
    RuleCode code{{}, compile_action(rule, event), guard.is_steady(), guard.vars_read()};
    const std::optional<int64_t> known = guard.constant_of(guard.root());
    if (known == 0) return nullptr;
    if (!known) emit_guard(code.guard, std::move(guard));
    return &rule_code_.emplace_back(std::move(code));
  }

  RuleSet compile_rules(const std::vector<source::Rule>& rules) {
    RuleSet set;
    set.on.resize(events_.size());
    if (!rules.empty()) set.line = rules.front().line;
    for (const source::Rule& rule : rules) {
      if (rule.on) {
        const size_t event = event_names_.number_of(*rule.on);
        set.on[event].push_back(compile_rule(rule, &events_[event]));
      } else {
        set.automatic.push_back(compile_rule(rule, nullptr));
      }
      if (rule.target) continue;
      for (const source::Binding& one : rule.set) set.set_while_staying.set(var_names_.number_of(one.name));
    }
    if (!set.on[bytecode::kDeadlineEvent].empty()) has_deadline_rule_ = true;
    return set;
  }

  RoutineId compile_on(const RuleSet& first, const Rules& then, size_t event) {
    Rules rules = first.on[event];
    rules.insert(rules.end(), then.begin(), then.end());
    Assembler assembler;
    assembler.add_rules(rules, "when");
    return assembler.empty() ? kNoRules : finish(assembler, {Op::kNoMatch}, first.line);
  }

  // Returns the most copies that the call can be issued with.
  uint32_t emit_count(Block& block, const source::State& state) const {
    if (state.effect.empty()) return 0;
    Expression count =
        expression(state.count.value_or(source::Text{"1", state.name.line}), "count", Scope::Zeros::kPending);
    count.set_root(count.binary(Op::kMax, count.root(), count.constant(0)));
    const int64_t most = count.constant_of(count.root()).value_or(limits::kCopies);
    if (most > 0) emit_assignment(block, {Value::frame(bytecode::kPending), std::move(count)});
    return static_cast<uint32_t>(std::min<int64_t>(most, limits::kCopies));
  }

  [[nodiscard]] Block compile_args(const source::State& state, const std::string& prefix) const {
    Block block;
    size_t word = bytecode::kFirstArg;
    for (const auto& [name, text] : state.args) {
      emit_assignment(block, {Value::frame(word++), expression(text, prefix + name.text)});
    }
    return block;
  }

  [[nodiscard]] Block compile_timeout(const source::State& state) const {
    Block block;
    if (state.timeout) {
      emit_assignment(block, {Value::frame(bytecode::kTimeoutMs), expression(*state.timeout, "timeout")});
    }
    return block;
  }

  State compile_state(const source::State& source) {
    State state;
    state.name = source.name.text;
    state.effect = source.effect;
    state.queue = source.queue;
    state.is_final = source.is_final;
    state.has_timeout = source.timeout.has_value();
    state.times_delivery = source.times_delivery;
    for (const source::Binding& arg : source.args) state.args.push_back(arg.name.text);

    Block count;
    state.copies_max = emit_count(count, source);
    const Block args = compile_args(source, state.has_report() ? "report." : "args.");
    const Block timeout = compile_timeout(source);
    const RuleSet own = compile_rules(source.rules);
    if (source.timeout && own.on[bytecode::kTimeoutEvent].empty() &&
        global_.on[bytecode::kTimeoutEvent].empty()) {
      refuse(source.timeout->line, R"(state {} has a timeout but no rule with on = "timeout")",
             quote(state.name));
    }

    Assembler enter;
    enter.add(count);
    enter.add_rules(own.automatic, "auto");
    enter.add(args);
    enter.add(timeout);
    state.enter = finish(enter, {Op::kRest}, source.name.line);
    Assembler stay;
    stay.add_rules(worth_retrying(own.automatic, own.set_while_staying | global_.set_while_staying), "auto");
    if (state.has_report()) stay.add(args);
    state.stay = finish(stay, {Op::kRemain}, source.name.line);

    state.on = source.is_final ? std::vector(events_.size(), kNoRules) : global_on_;
    for (size_t event = 0; event < events_.size(); ++event) {
      if (!own.on[event].empty()) state.on[event] = compile_on(own, global_.on[event], event);
    }
    return state;
  }

  const source::File& file_;
  Program program_;
  std::vector<Event> events_;  // By number, so with the built-in ones.
  Declared var_names_{"var"};
  Declared event_names_{"event"};
  Declared state_names_{"state"};
  std::deque<RuleCode> rule_code_;
  RuleSet global_;
  std::vector<RoutineId> global_on_;  // By event: what a state with no rules of its own runs.
  std::map<std::vector<int64_t>, RoutineId> ids_;
  size_t assembled_bytes_ = 0;
  bool has_deadline_rule_ = false;
};

}  // namespace

Program compile(std::string_view text, std::string_view file) {
  try {
    const source::File source = source::read(text);
    Program program = Compiler(source).compile();
    verify(program);
    return program;
  } catch (const Error& error) {
    throw Error(file, error.line(), error.cause());
  }
}

}  // namespace agentgpu::program
