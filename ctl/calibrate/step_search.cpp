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
constexpr size_t kRehearsalsMax = 4 * kPathsMax;

// Walks at random from `open`, answering each call as an agent would.
class Explorer {
 public:
  Explorer(Troupe& troupe, const program::Program& program) : troupe_(troupe), program_(program) {}

  // The shortest come first.
  std::vector<Path> explore() {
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
    Decision latest = troupe_.open(1).front();
    Decision call = latest;  // The one that issued the call,
    uint32_t answered = 0;   // and how many of its copies are answered.
    for (uint32_t i = 0; i < kWalkTries; ++i) {
      const program::State& state = program_.states.at(troupe_.state_of(latest));
      const std::optional<uint32_t> event = draw_event(state);
      if (!event) break;
      const program::RoutineId rules = rules_for(state, *event);
      const bool answers =
          (call.flags & AGENTGPU_CALL) != 0 && call.state == latest.state && answered < call.count;
      const Move move{
          *event, answers ? call.call : 0, answers ? answered : 0, {draw_fields(program_.routines[rules])}};
      const Decision decision = troupe_.move(move, 1).front();
      if (decision.status == AGENTGPU_STALE) call = {};  // A step entered the state again, with no copies.
      if (decision.status != AGENTGPU_APPLIED) continue;
      if (decision.reason != AGENTGPU_REASON_NONE) break;  // A fault is no step to go by.

      moves.push_back(move);
      Path& known = shortest_[rules];
      if (known.moves.empty() || moves.size() < known.moves.size())
        known = {state.name + "/" + program_.events[*event].name, moves};
      latest = decision;
      const bool is_new_call = (latest.flags & AGENTGPU_CALL) != 0 && latest.call != call.call;
      if (is_new_call) call = latest;
      answered = is_new_call ? 0 : answered + 1;
    }
    troupe_.close(1);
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
    std::vector<int64_t> marks(rules.words.begin() + rules.instruction_count, rules.words.end());
    for (const program::Var& var : program_.vars) marks.push_back(var.first_value);
    Move::Fields fields{};
    for (int64_t& field : fields) {
      const uint64_t kind = random_() % 3;
      if (kind == 1) field = static_cast<int64_t>(1 + random_() % 3);
      if (kind == 2 && !marks.empty()) {
        const auto mark = static_cast<uint64_t>(marks[random_() % marks.size()]);
        field = static_cast<int64_t>(mark + random_() % 3 - 1);
      }
    }
    return fields;
  }

  // A real cohort shares its body but not its fields, and a GPU pays for lanes that part ways.
  Path vary(Path path, const program::Routine& rules) {
    std::vector<Move::Fields>& variants = path.moves.back().variants;
    while (variants.size() < kVariants) variants.push_back(draw_fields(rules));
    const Take take = troupe_.perform(path, kVariants);
    for (uint32_t i = kVariants - 1; i > 0; --i) {
      if (!take.applied[i]) variants.erase(variants.begin() + i);
    }
    return path;
  }

  Troupe& troupe_;
  const program::Program& program_;
  std::mt19937_64 random_;
  std::map<program::RoutineId, Path> shortest_;
};

// Sets `expected`, unless a timer or `age` makes a slow take differ from one that takes no time.
void rehearse(Troupe& troupe, Path& path) {
  Take prompt = troupe.perform(path, limits::kCohort);
  const Take slow = troupe.perform(path, limits::kCohort, kSteadyNs);
  if (!slow.heard_timer && slow.digests == prompt.digests) path.expected = std::move(prompt.digests);
}

}  // namespace

std::vector<Path> survey(const stage::Setup& setup, const program::Program& program) {
  const std::unique_ptr<stage::Stage> stage = stage::make_virtual(setup);
  Troupe troupe(*stage, program);
  std::vector<Path> paths = Explorer(troupe, program).explore();
  if (paths.empty()) paths.push_back({"open", {}});
  paths.resize(std::min(paths.size(), kRehearsalsMax));
  for (Path& path : paths) rehearse(troupe, path);

  const auto is_unsteady = [](const Path& path) { return path.expected.empty(); };
  if (!std::ranges::all_of(paths, is_unsteady)) std::erase_if(paths, is_unsteady);
  paths.resize(std::min(paths.size(), kPathsMax));
  return paths;
}

}  // namespace agentgpu::ctl::calibrate
