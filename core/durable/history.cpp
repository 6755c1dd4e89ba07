#include "core/durable/history.hpp"

#include <deque>
#include <map>
#include <set>

#include "core/durable/changes.hpp"
#include "core/durable/definitions.hpp"
#include "program/source.hpp"

namespace agentgpu::core {
namespace {

using namespace record;  // NOLINT(google-build-using-namespace): the fields' names.
namespace source = program::source;
using shm::Cause;

// A state, in the text of its version.
struct StateSource {
  const source::File& file;
  const source::State& state;
  uint32_t version;
};

const source::State& state_named(const source::File& file, const std::string& name) {
  const auto found = std::ranges::find(file.states, name, [](const auto& state) { return state.name.text; });
  require(found != file.states.end(), "a step leaves its program");
  return *found;
}

// The rules are tried in this order. `on` is empty for the automatic ones.
PastRule rule_at(const source::File& file, const source::State& state, const std::string& on, int64_t rank) {
  for (const auto* rules : {&state.rules, &file.rules}) {
    for (const source::Rule& rule : *rules) {
      if (rule.on.value_or(source::Text{}).text != on || rank-- > 0) continue;
      return {rule.line,
              state.name.text,
              on,
              rule.when.value_or(source::Text{}).text,
              rule.target.value_or(source::Text{}).text,
              rules == &file.rules};
    }
  }
  throw BadRecord("a step ran a rule that its program lacks");
}

// An open's first rank stands for the move to the start.
void follow_trail(PastStep& step, const source::File& file, std::span<const int64_t> ranks) {
  const bool is_open = step.cause == Cause::kOpen;
  const source::State* state = &state_named(file, is_open ? file.start.text : step.from);
  std::string on = step.cause == Cause::kTimeout    ? "timeout"
                   : step.cause == Cause::kDeadline ? "deadline"
                   : step.cause == Cause::kWake     ? "wake"
                                                    : step.name;
  for (size_t i = is_open ? 1 : 0; i < ranks.size(); ++i) {
    const PastRule& rule = step.rules.emplace_back(rule_at(file, *state, i == 0 ? on : "", ranks[i]));
    if (!rule.target.empty()) state = &state_named(file, rule.target);
  }
}

// A change has no key, and in a new file it may come before every record that has. So the key's runs are
// found first, each with its namespace.
class RunFinder {
 public:
  explicit RunFinder(shm::Key key) : key_(key) {}

  void read(Decoder& record) {
    if (record.kind() == Kind::kClock) last_run_ = Clock::from(record).last_run;
    if (record.kind() == Kind::kSession) {
      record.place();
      record.short_text();
    } else if (record.kind() != Kind::kStep) {
      return;
    }
    const auto [key, space] = record.key();
    if (key != key_) return;
    if (record.kind() == Kind::kSession) {
      runs_[last_run_ - record.numbers<kSessionFields>()[kRunsAgo]] = space;
    } else if (const auto numbers = record.numbers<kStepFields>(); numbers[kToState] != 0) {
      runs_[last_run_ - numbers[kStepRunsAgo]] = space;
    }
  }

  std::map<uint64_t, uint8_t> finish() && { return std::move(runs_); }

 private:
  shm::Key key_;
  uint64_t last_run_ = 0;
  std::map<uint64_t, uint8_t> runs_;
};

class HistoryBuilder {
 public:
  HistoryBuilder(shm::Key key, std::map<uint64_t, uint8_t> runs, size_t steps_max)
      : key_(key), runs_(std::move(runs)), steps_max_(steps_max) {}

  void start_block() { shapes_.clear(); }

  void read(Decoder& record) {
    switch (record.kind()) {
      case Kind::kClock: return start_round(Clock::from(record));
      case Kind::kSpace: return add_space(record);
      case Kind::kName: return add_name(read_name(record));
      case Kind::kProgram:
      case Kind::kVersion: return programs_.read(record);
      case Kind::kStep: return add_step(record);
      case Kind::kShape: return shapes_.push_back(Shape::from(record));
      case Kind::kChanges: return add_changes(record);
      case Kind::kSession: return add_image(record);
      case Kind::kErasure: return add_erasure(record);
      default: return;
    }
  }

  History finish() && {
    history_.steps.assign(steps_.begin(), steps_.end());
    for (const auto& [number, space] : spaces_) {
      if (space.is_live) history_.live_in.push_back(space.name);
    }
    return std::move(history_);
  }

 private:
  struct Space {
    std::string name;
    std::map<int64_t, std::string> names;
    // Of the key's session.
    uint64_t run = 0;
    std::vector<int64_t> vars;
    std::optional<uint64_t> last_step;  // In this round, counted over all steps.
    bool is_live = false;
    // In this round.
    bool is_opened = false;
    bool is_closed = false;
    std::set<size_t> changed_vars;  // By `changes` records.
  };

  void start_round(const Clock& clock) {
    clock_ = clock;
    if (history_.since_wall_ns == 0) history_.since_wall_ns = clock.wall_ns;
    for (Space* space : stepped_) {
      space->last_step.reset();
      space->is_opened = false;
      space->changed_vars.clear();
    }
    stepped_.clear();
  }

  void add_space(Decoder& record) {
    Space& space = spaces_[narrow<uint8_t>(record.numbers<1>()[0])];
    space.name = record.rest();
  }
  void add_name(const program::NameRecord& name) { spaces_[name.space].names[name.number] = name.text; }

  // Null for another key's record.
  Space* take_key(Decoder& record) {
    const auto [key, space] = record.key();
    return key == key_ ? &spaces_[space] : nullptr;
  }

  StateSource locate(int64_t stored) {
    auto program = programs_.upper_bound(stored);
    require(program != programs_.begin(), "a session is in no known state");
    --program;
    auto file = files_.find(program->first);
    try {
      if (file == files_.end())
        file = files_.emplace(program->first, source::read(program->second.text)).first;
    } catch (const program::Error& error) {
      throw BadRecord(error.what());
    }
    const auto& states = file->second.states;
    return {file->second, states[narrow<size_t>(stored - program->first, std::ssize(states) - 1)],
            program->second.number.value_or(0)};
  }

  PastStep& append(Space& space, uint64_t run) {
    if (steps_.size() == steps_max_) {
      steps_.pop_front();
      ++history_.earlier_steps;
    }
    return steps_.emplace_back(PastStep{.wall_ns = clock_.wall_ns, .space = space.name, .run = run});
  }

  void add_step(Decoder& record) {
    Space* const space = take_key(record);
    if (space == nullptr) return;
    const auto numbers = record.numbers<kStepFields>();
    const auto rule_count = narrow<uint32_t>(numbers[kRuleCount], limits::kMoves + 1);
    const size_t ranks = std::min(rule_count, bytecode::kTrailRules);
    std::vector<int64_t> rest(ranks + narrow<size_t>(numbers[kFieldCount], limits::kFields));
    record.read(rest);

    const bool has_session = numbers[kToState] != 0;
    PastStep& step = append(*space, has_session ? clock_.last_run - numbers[kStepRunsAgo] : 0);
    step.cause = static_cast<Cause>(narrow<uint8_t>(numbers[kCause], kLastCause));
    step.status = static_cast<shm::Status>(narrow<uint8_t>(numbers[kStatus], shm::kStatusCount - 1));
    step.reason = static_cast<shm::Reason>(narrow<uint8_t>(numbers[kReason]));
    step.name = space->names[numbers[kInputName]];
    step.subject = space->names[numbers[kSubject]];
    step.answered_call = narrow<uint32_t>(numbers[kAnsweredCall]);
    step.index = narrow<uint32_t>(numbers[kAnsweredIndex]);
    step.issued_call = narrow<uint32_t>(numbers[kIssuedCall]);
    step.more_rules = rule_count - static_cast<uint32_t>(ranks);
    if (!has_session) return;
    if (numbers[kFromState] != 0)
      step.from = locate(narrow<int64_t>(numbers[kFromState]) - 1).state.name.text;
    explain(step, locate(narrow<int64_t>(numbers[kToState]) - 1), std::span(rest).first(ranks),
            std::span(rest).subspan(ranks));
    remember(*space, step, ranks > 0);
  }

  void add_changes(Decoder& record) {
    while (!record.rest().empty()) {
      change_.read(record, shapes_);
      if (const auto found = runs_.find(change_.run(clock_)); found != runs_.end())
        add_change(spaces_[found->second], shapes_[change_[kShapeNumber]]);
    }
  }

  void add_change(Space& space, const Shape& shape) {
    PastStep& step = append(space, space.run = change_.run(clock_));
    step.cause = shape.cause;
    step.status = shape.cause == Cause::kEvent ? shm::Status::kApplied : shm::Status::kTimer;
    step.reason = shape.reason;
    step.name = space.names[shape.name];
    const auto call = narrow<uint32_t>(change_[kChangeCall]);
    const bool issues = shape.enters && change_[kChangeCount] > 0;
    step.issued_call = issues ? call : 0;
    step.answered_call = shape.answers ? call - (issues ? 1 : 0) : 0;
    step.index = narrow<uint32_t>(change_[kChangeIndex]);
    step.more_rules = shape.rule_count - static_cast<uint32_t>(shape.ranks.size());
    step.from = locate(shape.from_state).state.name.text;
    const StateSource to = locate(shape.to_state);
    explain(step, to, shape.ranks, change_.event_fields(shape));
    for (size_t i = 0; i < shape.vars.size(); ++i) {
      const auto number = narrow<size_t>(shape.vars[i], std::ssize(to.file.vars) - 1);
      step.changes.emplace_back(to.file.vars[number].name, change_.vars(shape)[i]);
      if (space.is_opened) space.changed_vars.insert(number);
    }
  }

  static void explain(PastStep& step, const StateSource& to, std::span<const int64_t> ranks,
                      std::span<const int64_t> fields) {
    step.program = to.file.name;
    step.version = to.version;
    step.to = to.state.name.text;
    step.is_final = to.state.is_final;
    if (step.issued_call != 0) step.effect = to.state.effect;
    if (!ranks.empty()) follow_trail(step, to.file, ranks);
    const auto event = std::ranges::find(to.file.events, step.name, &program::Event::name);
    for (size_t i = 0; event != to.file.events.end() && i < std::min(fields.size(), event->fields.size());
         ++i)
      step.fields.emplace_back(event->fields[i], fields[i]);
  }

  void remember(Space& space, const PastStep& step, bool ran_rules) {
    if (step.cause == Cause::kClose && step.status == shm::Status::kApplied) space.is_closed = true;
    if (!ran_rules) return;
    space.last_step = history_.earlier_steps + steps_.size() - 1;
    stepped_.push_back(&space);
    if (step.cause != Cause::kOpen) return;
    space.is_opened = true;
    space.run = step.run;
    space.vars.clear();
    space.changed_vars.clear();
  }

  void add_image(Decoder& record) {
    record.place();
    record.short_text();
    Space* const space = take_key(record);
    if (space == nullptr) return;
    const auto fields = record.numbers<kSessionFields>();
    const std::vector<program::Var>& declared = locate(fields[kState]).file.vars;
    std::vector<int64_t> vars(narrow<size_t>(fields[kWords], device::kSessionWordsMax));
    record.read(vars);
    require(vars.size() >= declared.size(), "a session does not fit its program");

    // An open is compared with the program's first values.
    const uint64_t run = clock_.last_run - fields[kRunsAgo];
    if (space->run == run && space->last_step >= history_.earlier_steps) {
      PastStep& step = steps_[space->last_step.value_or(0) - history_.earlier_steps];
      for (size_t i = 0; i < declared.size(); ++i) {
        if (space->changed_vars.contains(i)) continue;
        if (vars[i] != (i < space->vars.size() ? space->vars[i] : declared[i].first_value))
          step.changes.emplace_back(declared[i].name, vars[i]);
      }
    }
    space->is_live = true;
    space->run = run;
    space->vars = std::move(vars);
  }

  // A round's erasures follow all of its steps, which may have opened the key again. Its images come last.
  void add_erasure(Decoder& record) {
    Space* const space = take_key(record);
    if (space == nullptr) return;
    if (!std::exchange(space->is_closed, false) && !space->is_opened) append(*space, space->run);
    space->is_live = false;
  }

  shm::Key key_;
  std::map<uint64_t, uint8_t> runs_;
  size_t steps_max_;
  Clock clock_;
  std::vector<Shape> shapes_;
  StoredChange change_;
  std::map<int64_t, Space> spaces_;
  std::vector<Space*> stepped_;
  StoredPrograms programs_;
  std::map<int64_t, source::File> files_;
  std::deque<PastStep> steps_;
  History history_;
};

template <typename Visitor>
void read_records(const journal::Block& block, Visitor& visitor) {
  try {
    BadRecordPolicy(false).each_record(block.body, [&](Decoder& record) { visitor.read(record); });
  } catch (const BadRecord& error) {
    throw journal::Damage(std::string(block.path), block.offset, error.what());
  }
}

}  // namespace

History read_history(journal::Reader& reader, shm::Key key, size_t steps_max) {
  std::vector<journal::Block> blocks;
  RunFinder finder(key);
  while (const std::optional<journal::Block> block = reader.next())
    read_records(blocks.emplace_back(*block), finder);

  HistoryBuilder builder(key, std::move(finder).finish(), steps_max);
  for (const journal::Block& block : blocks) {
    builder.start_block();
    read_records(block, builder);
  }
  return std::move(builder).finish();
}

}  // namespace agentgpu::core
