#include "program/linker.hpp"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <span>

#include "device/rules/bytecode.hpp"

namespace agentgpu::program {
namespace {

uint32_t size_of(const auto& table) { return static_cast<uint32_t>(table.size()); }

template <typename T>
T& grown_to(std::vector<T>& table, size_t index) {
  if (index >= table.size()) table.resize(index + 1);
  return table[index];
}

uint8_t var_count(const Program& program) {
  return static_cast<uint8_t>(program.vars.size() - setting_count(program));
}

uint16_t session_words(const Program& program) {
  size_t most = 0;
  for (const State& state : program.states) {
    most = std::max(
        most, state.args.size() + (state.times_delivery ? 1 : 0) + device::answered_words(state.copies_max));
  }
  const bool has_queues =
      std::ranges::any_of(program.states, [](const State& s) { return !s.queue.empty(); });
  return static_cast<uint16_t>(var_count(program) + most + (has_queues ? device::kQueueWords : 0) +
                               device::role_words(program.role));
}

// Its rules, each automatic move, and coming to rest.
uint32_t step_work(const Program& program) {
  uint32_t longest = 0;
  uint32_t longest_move = 0;
  for (const Routine& routine : program.routines) {
    longest = std::max(longest, routine.instruction_count);
    const bool moves = std::ranges::any_of(
        std::span(routine.words).first(routine.instruction_count),
        [](int64_t word) { return bytecode::Instruction::from_word(word).op == bytecode::Op::kCountMove; });
    if (moves) longest_move = std::max(longest_move, routine.instruction_count);
  }
  return 2 * longest + limits::kMoves * longest_move;
}

// A power of two that leaves the table at most half full.
uint32_t event_slots(const Program& program) { return std::bit_ceil(2 * size_of(program.events)); }

constexpr std::string_view kMorePlaces = "\n...";

// Whether a route's label has yet to name this program.
bool lacks(std::string_view label, const std::string& program) {
  return !label.ends_with(kMorePlaces) && !label.starts_with(program + '/') &&
         label.find('\n' + program + '/') == std::string_view::npos;
}

void extend(std::string& label, const std::string& place) {
  constexpr size_t kBytesMax = 60;  // So that a table still fits a terminal.
  if (label.empty()) {
    label = place;
  } else {
    label += label.size() + place.size() < kBytesMax ? '\n' + place : std::string(kMorePlaces);
  }
}

}  // namespace

Linker::Linker(device::Tables& tables, Names& names) : tables_(tables), names_(names) {
  rebuild([] {});
}

Version Linker::prepare(const Program& program) {
  Version version{program, {}, step_work(program), interprets_all_ ? nullptr : find_compiled(program)};
  version.outline.routines = std::vector<Routine>();
  for (const Routine& routine : program.routines) version.routines.push_back(share(routine));
  return version;
}

std::shared_ptr<Code> Linker::share(const Routine& routine) {
  const uint64_t hash = XXH3_64bits(routine.words.data(), std::span(routine.words).size_bytes());
  for (auto [entry, end] = shared_.equal_range(hash); entry != end; ++entry) {
    if (auto code = entry->second.lock(); code && code->words == routine.words) return code;
  }
  auto code = std::make_shared<Code>(Code{routine.words});
  shared_.emplace(hash, code);
  return code;
}

size_t Linker::table_bytes() const {
  return std::span(tables_.code).size_bytes() + std::span(tables_.dispatch).size_bytes();
}

void Linker::link(const Version& version) {
  const Program& program = version.outline;
  for (const auto& code : version.routines) {
    if (code->start != 0) continue;
    code->start = size_of(tables_.code);
    tables_.code.insert(tables_.code.end(), code->words.begin(), code->words.end());
  }
  names_.intern(version.space, program.name);
  grown_to(tables_.versions, version.index) = {
      .first_state = version.first_state,
      .first_var = size_of(tables_.vars),
      .var_count = var_count(program),
      .setting_count = static_cast<uint8_t>(setting_count(program)),
      .session_words = session_words(program),
      .open = route_of(*version.routines[program.open], program.name, [] { return "open"; }),
      .role = program.role,
      .need_count = static_cast<uint8_t>(program.needs.size()),
      .needs = {},
      .var_index = {}};
  std::ranges::copy(program.needs, tables_.versions[version.index].needs.begin());
  link_vars(version);
  link_states(version);
  link_events(version);
  link_compiled(version);
  uint32_t& work = tables_.spaces[version.space].step_work;
  work = std::max(work, version.step_work);
}

template <typename Place>
device::Route Linker::route_of(Code& code, const std::string& program, Place place) {
  if (code.route == 0) {
    auto& taken = tables_.route_code;
    while (first_free_route_ < taken.size() && taken[first_free_route_] != 0) ++first_free_route_;
    check_room(first_free_route_ + 1, limits::kRoutes, "routes");
    code.route = static_cast<device::Route>(first_free_route_);
  }
  if (uint32_t& start = grown_to(tables_.route_code, code.route); start == 0) {
    start = code.start;
    ++route_count_;
  }
  if (std::string& label = grown_to(route_labels_, code.route); lacks(label, program))
    extend(label, fmt::format("{}/{}", program, place()));
  return code.route;
}

void Linker::link_compiled(const Version& version) {
  tables_.compiled_routes.resize(tables_.route_code.size());
  if (version.compiled == nullptr) return;
  const auto link_route = [&](RoutineId id) {
    if (id != kNoRules) tables_.compiled_routes[version.routines[id]->route] = version.compiled->routes[id];
  };
  link_route(version.outline.open);
  for (uint32_t number = version.first_state; const State& state : version.outline.states) {
    tables_.states[number++].compiled_program = version.compiled->number;
    std::ranges::for_each(state.on, link_route);
  }
}

void Linker::link_vars(const Version& version) {
  device::VersionEntry& entry = tables_.versions[version.index];
  const auto count = static_cast<uint8_t>(entry.declared_count());
  tables_.first_values.resize(entry.first_var + count);
  entry.var_index.fill(count);
  for (uint8_t number = 0; const Var& var : version.outline.vars) {
    const shm::Name name = names_.intern(version.space, var.name);
    tables_.vars.push_back({name, var.word, var.is_setting});
    size_t slot = name % entry.var_index.size();
    while (entry.var_index[slot] != count) slot = (slot + 1) % entry.var_index.size();
    if (!var.is_kept) entry.var_index[slot] = number;  // Otherwise no open can find it.
    ++number;
    tables_.first_values[entry.first_var + (var.is_setting ? entry.var_count : 0) + var.word] =
        var.first_value;
  }
}

// The events' table comes next in `tables_.events`.
void Linker::link_states(const Version& version) {
  const Program& program = version.outline;
  const device::VersionEntry& entry = tables_.versions[version.index];
  const auto intern = [&](const std::string& text) { return names_.intern(version.space, text); };
  for (uint32_t number = version.first_state; const State& state : program.states) {
    grown_to(tables_.states, number) = {.first_state = version.first_state,
                                        .first_event = size_of(tables_.events),
                                        .first_route = size_of(tables_.dispatch),
                                        .enter = version.routines[state.enter]->start,
                                        .stay = version.routines[state.stay]->start,
                                        .event_mask = static_cast<uint16_t>(event_slots(program) - 1),
                                        .state_count = static_cast<uint16_t>(program.states.size()),
                                        .queue = names_.intern_queue(version.space, state.queue),
                                        .var_count = entry.var_count,
                                        .setting_count = entry.setting_count,
                                        .arg_count = static_cast<uint8_t>(state.args.size()),
                                        .compiled_program = 0,
                                        .is_final = state.is_final,
                                        .has_timeout = state.has_timeout,
                                        .times_delivery = state.times_delivery,
                                        .has_report = state.has_report()};
    for (size_t event = 0; event < state.on.size(); ++event) {
      const auto place = [&] { return fmt::format("{}/{}", state.name, event_name(program, event)); };
      const RoutineId rules = state.on[event];
      tables_.dispatch.push_back(rules == kNoRules ? device::Route{0}
                                                   : route_of(*version.routines[rules], program.name, place));
    }
    grown_to(tables_.labels, number++) = {static_cast<uint16_t>(version.index), intern(program.name),
                                          intern(state.name)};
    intern(state.effect);
    for (const std::string& arg : state.args) intern(arg);
  }
}

void Linker::link_events(const Version& version) {
  const uint32_t slots = event_slots(version.outline);
  tables_.events.resize(tables_.events.size() + slots);
  const auto table = std::span(tables_.events).last(slots);
  uint16_t number = bytecode::kBuiltinEvents;
  for (const Event& event : version.outline.events) {
    device::EventEntry entry{names_.intern(version.space, event.name), number++, size_of(event.fields), {}};
    for (size_t i = 0; i < event.fields.size(); ++i)
      entry.fields[i] = names_.intern(version.space, event.fields[i]);
    uint32_t slot = entry.name % slots;
    while (table[slot].name != 0) slot = (slot + 1) % slots;
    table[slot] = entry;
  }
}

void Linker::clear() {
  // Route 0 has code like any other, so the scheduler need not treat it apart.
  const auto unused = bytecode::Operand::of(bytecode::kFrame, bytecode::kPending);
  tables_.code = {bytecode::Instruction{bytecode::Op::kNoMatch, {}, unused, unused}.to_word()};
  tables_.route_code = {0};
  route_labels_ = {""};
  route_count_ = first_free_route_ = 1;
  tables_.compiled_routes.clear();
  tables_.dispatch.clear();
  tables_.states.clear();
  tables_.labels.clear();
  tables_.events.clear();
  tables_.vars.clear();
  tables_.first_values.clear();
  tables_.versions.clear();
  for (device::SpaceEntry& space : tables_.spaces) space.step_work = 0;
  for (const auto& entry : shared_) {
    if (const auto code = entry.second.lock()) code->start = 0;
  }
}

// Code that lives on may no longer be where any input starts.
void Linker::forget_unused() {
  std::erase_if(shared_, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& entry : shared_) {
    const auto code = entry.second.lock();
    if (code->route >= tables_.route_code.size() || tables_.route_code[code->route] == 0) code->route = 0;
  }
}

}  // namespace agentgpu::program
