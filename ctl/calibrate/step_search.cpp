#include "ctl/calibrate/step_search.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <random>

#include "device/rules/bytecode.hpp"

namespace agentgpu::ctl::calibrate {
namespace {

constexpr uint32_t kWalks = 256;
constexpr uint32_t kWalkTries = 64;
constexpr uint32_t kVariants = 8;
constexpr size_t kCandidatesMax = 4 * kPathsMax;

// Walks at random from `open`, answering each call as an agent would.
class PathSearch {
 public:
  PathSearch(SessionGroup& group, const program::Program& program) : group_(group), program_(program) {}

  // The shortest come first.
  std::vector<Path> run() {
    for (uint32_t i = 0; i < kWalks; ++i) walk();
    std::vector<Path> paths;
    paths.reserve(shortest_.size());
    for (auto& [rules, path] : shortest_) paths.push_back(vary(std::move(path), program_.routines[rules]));
    std::ranges::stable_sort(paths, {}, [](const Path& path) { return path.moves.size(); });
    return paths;
  }

 private:
  void walk() {
    std::vector<Move> moves;
    Decision latest = group_.open(1).front();
    Decision call = latest;  // The one that issued the call,
    uint32_t answered = 0;   // and how many of its copies are answered.
    for (uint32_t i = 0; i < kWalkTries; ++i) {
      const program::State& state = program_.states.at(group_.state_of(latest));
      const std::optional<uint32_t> event = draw_event(state);
      if (!event) break;
      const program::RoutineId rules = rules_for(state, *event);
      const bool answers =
          (call.flags & AGENTGPU_CALL) != 0 && call.state == latest.state && answered < call.count;
      const Move move{
          *event, answers ? call.call : 0, answers ? answered : 0, {draw_fields(program_.routines[rules])}};
      const Decision decision = group_.move(move, 1).front();
      if (decision.status == AGENTGPU_STALE) call = {};  // A step entered the state again, with no copies.
      if (decision.status != AGENTGPU_APPLIED) continue;
      if (decision.reason != AGENTGPU_REASON_NONE) break;  // A step that faults is not worth timing.

      moves.push_back(move);
      Path& known = shortest_[rules];
      if (known.moves.empty() || moves.size() < known.moves.size())
        known = {state.name + "/" + program_.events[*event].name, moves};
      latest = decision;
      const bool is_new_call = (latest.flags & AGENTGPU_CALL) != 0 && latest.call != call.call;
      if (is_new_call) call = latest;
      answered = is_new_call ? 0 : answered + 1;
    }
    group_.close(1);
  }

  static program::RoutineId rules_for(const program::State& state, uint32_t event) {
    return state.is_final ? program::kNoRules : state.on[bytecode::kBuiltinEvents + event];
  }

  std::optional<uint32_t> draw_event(const program::State& state) {
    std::vector<uint32_t> events;
    for (uint32_t event = 0; event < program_.events.size(); ++event) {
      if (rules_for(state, event) != program::kNoRules) events.push_back(event);
    }
    if (events.empty()) return std::nullopt;
    return events[random_() % events.size()];
  }

  // Mostly small numbers. The rest lie at or beside what a guard may compare them with.
  Move::Fields draw_fields(const program::Routine& rules) {
    std::vector<int64_t> constants(rules.words.begin() + rules.instruction_count, rules.words.end());
    for (const program::Var& var : program_.vars) constants.push_back(var.first_value);
    Move::Fields fields{};
    for (int64_t& field : fields) {
      const uint64_t kind = random_() % 3;
      if (kind == 1) field = static_cast<int64_t>(1 + random_() % 3);
      if (kind == 2 && !constants.empty()) {
        const auto constant = static_cast<uint64_t>(constants[random_() % constants.size()]);
        field = static_cast<int64_t>(constant + random_() % 3 - 1);
      }
    }
    return fields;
  }

  // A real cohort shares its body but not its fields, and a GPU is slower when its lanes diverge.
  Path vary(Path path, const program::Routine& rules) {
    std::vector<Move::Fields>& variants = path.moves.back().variants;
    while (variants.size() < kVariants) variants.push_back(draw_fields(rules));
    const Trial trial = group_.run(path, kVariants);
    for (uint32_t i = kVariants - 1; i > 0; --i) {
      if (!trial.applied[i]) variants.erase(variants.begin() + i);
    }
    return path;
  }

  SessionGroup& group_;
  const program::Program& program_;
  std::mt19937_64 random_;
  std::map<program::RoutineId, Path> shortest_;
};

// Sets `expected`, unless a timer or `age` makes a slow trial differ from one that takes no time.
void set_expected(SessionGroup& group, Path& path) {
  Trial quick = group.run(path, limits::kCohort);
  const Trial slow = group.run(path, limits::kCohort, kSteadyNs);
  if (!slow.has_timer_fired && slow.digests == quick.digests) path.expected = std::move(quick.digests);
}

}  // namespace

std::vector<Path> find_paths(const harness::Setup& setup, const program::Program& program) {
  const std::unique_ptr<harness::Harness> harness = harness::make_virtual(setup);
  SessionGroup group(*harness, program);
  std::vector<Path> paths = PathSearch(group, program).run();
  if (paths.empty()) paths.push_back({"open", {}});
  paths.resize(std::min(paths.size(), kCandidatesMax));
  for (Path& path : paths) set_expected(group, path);

  const auto is_unsteady = [](const Path& path) { return path.expected.empty(); };
  if (!std::ranges::all_of(paths, is_unsteady)) std::erase_if(paths, is_unsteady);
  paths.resize(std::min(paths.size(), kPathsMax));
  return paths;
}

}  // namespace agentgpu::ctl::calibrate
