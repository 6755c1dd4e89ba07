#include "program/library.hpp"

#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <bit>
#include <span>
#include <utility>

#include "device/bytecode.hpp"
#include "program/verify.hpp"
#include "shm/atomics.hpp"

namespace agentgpu::program {
namespace {

void check_room(size_t needed, size_t limit, std::string_view what) {
  if (needed > limit) {
    throw LibraryFull(
        fmt::format("loading this program would pass the daemon's limit of {} {}", limit, what));
  }
}

uint32_t size_of(const auto& table) { return static_cast<uint32_t>(table.size()); }

uint16_t session_words(const Program& program) {
  size_t most = 0;
  for (const State& state : program.states) {
    most = std::max(most, state.args.size() + device::answered_words(state.copies_max));
  }
  return static_cast<uint16_t>(program.vars.size() + most);
}

// A power of two that leaves the table at most half full.
uint32_t event_slots(const Program& program) { return std::bit_ceil(2 * size_of(program.events)); }

}  // namespace

Library::Library(shm::Catalog& catalog) : catalog_(catalog) {
  // Route 0 has code like any other, so the scheduler need not treat it apart.
  const auto unused = bytecode::Operand::of(bytecode::kFrame, bytecode::kPending);
  tables_.code = {bytecode::Instruction{bytecode::Op::kNoMatch, {}, unused, unused}.to_word()};
  tables_.route_code = {0};
  route_labels_ = {""};
  tables_.newest.resize(limits::kNames);
  intern("");
  publish_names();
}

Loaded Library::load(const Program& program) {
  before_last_load_.reset();
  verify(program);
  const Mark before = mark();
  try {
    Loaded loaded = link(program);
    if (loaded.is_new) before_last_load_ = before;
    return loaded;
  } catch (...) {
    roll_back(before);
    throw;
  }
}

void Library::undo_load() {
  if (const auto before = std::exchange(before_last_load_, std::nullopt)) roll_back(*before);
}

Library::Mark Library::mark() const {
  return {tables_.code.size(),   tables_.route_code.size(), tables_.dispatch.size(), tables_.states.size(),
          tables_.events.size(), tables_.vars.size(),       tables_.versions.size()};
}

void Library::roll_back(const Mark& mark) {
  for (; versions_.size() > mark.versions; versions_.pop_back()) {
    tables_.newest[versions_.back().name] = versions_.back().previous;
  }
  tables_.code.resize(mark.code);
  tables_.route_code.resize(mark.routes);
  tables_.dispatch.resize(mark.dispatch);
  tables_.states.resize(mark.states);
  tables_.events.resize(mark.events);
  tables_.vars.resize(mark.vars);
  tables_.versions.resize(mark.versions);
  route_labels_.resize(mark.routes);
  std::erase_if(names_, [this](const auto& entry) { return entry.second >= published_names_; });
  std::erase_if(routines_, [&mark](const auto& entry) { return entry.second.start >= mark.code; });
  for (auto& [hash, routine] : routines_) {
    if (routine.route >= mark.routes) routine.route = 0;
  }
}

// Clients see nothing before `publish`, which cannot fail.
Loaded Library::link(const Program& program) {
  Version version{{program, {}}, 1, intern(program.name), 0};
  version.outline.program.routines = std::vector<Routine>();
  std::vector<Placed*> routines;
  for (const Routine& routine : program.routines) {
    routines.push_back(&place(routine));
    version.outline.routine_starts.push_back(routines.back()->start);
  }
  version.previous = tables_.newest[version.name];
  if (version.previous != 0) {
    const Version& newest = versions_[version.previous - 1];
    if (newest.outline == version.outline) return {program.name, newest.number, false};
    version.number = newest.number + 1;
  }
  check_room(versions_.size() + 1, limits::kVersions, "program versions");
  check_room(tables_.states.size() + program.states.size(), limits::kLoadedStates, "states");

  Placed& open = *routines[program.open];
  if (open.route == 0) add_route(open, program.name + "/open");
  tables_.versions.push_back({.first_state = size_of(tables_.states),
                              .first_var = size_of(tables_.vars),
                              .var_count = static_cast<uint16_t>(program.vars.size()),
                              .session_words = session_words(program),
                              .open = open.route});
  for (const Var& var : program.vars) tables_.vars.push_back({var.first_value, intern(var.name)});
  link_states(program, routines);
  link_events(program);
  check_room(std::span(tables_.code).size_bytes() + std::span(tables_.dispatch).size_bytes(),
             limits::kTableBytes, "bytes of code and dispatch tables");

  Loaded loaded{program.name, version.number, true};
  versions_.push_back(std::move(version));
  publish(versions_.back());
  return loaded;
}

shm::Name Library::intern(const std::string& name) {
  if (const auto found = names_.find(name); found != names_.end()) return found->second;
  check_room(names_.size() + 1, limits::kNames, "names");
  return names_.emplace(name, static_cast<shm::Name>(names_.size())).first->second;
}

Library::Placed& Library::place(const Routine& routine) {
  const std::span words(routine.words);
  const uint64_t hash = XXH3_64bits(words.data(), words.size_bytes());
  for (auto [entry, end] = routines_.equal_range(hash); entry != end; ++entry) {
    Placed& placed = entry->second;
    if (std::ranges::equal(words, std::span(tables_.code).subspan(placed.start, placed.words))) return placed;
  }
  const Placed placed{size_of(tables_.code), size_of(words), 0};
  tables_.code.insert(tables_.code.end(), words.begin(), words.end());
  return routines_.emplace(hash, placed)->second;
}

void Library::add_route(Placed& routine, std::string label) {
  check_room(tables_.route_code.size() + 1, limits::kRoutes, "routes");
  routine.route = static_cast<device::Route>(tables_.route_code.size());
  tables_.route_code.push_back(routine.start);
  route_labels_.push_back(std::move(label));
}

// The events' table comes next in `tables_.events`.
void Library::link_states(const Program& program, const std::vector<Placed*>& routines) {
  const uint32_t first_state = size_of(tables_.states);
  for (const State& state : program.states) {
    tables_.states.push_back({.first_state = first_state,
                              .first_event = size_of(tables_.events),
                              .first_route = size_of(tables_.dispatch),
                              .enter = routines[state.enter]->start,
                              .stay = routines[state.stay]->start,
                              .event_mask = static_cast<uint16_t>(event_slots(program) - 1),
                              .state_count = static_cast<uint16_t>(program.states.size()),
                              .var_count = static_cast<uint8_t>(program.vars.size()),
                              .arg_count = static_cast<uint8_t>(state.args.size()),
                              .is_final = state.is_final,
                              .has_timeout = state.has_timeout,
                              .has_queue = !state.queue.empty()});
    for (size_t event = 0; event < state.on.size(); ++event) {
      Placed* rules = state.on[event] == kNoRules ? nullptr : routines[state.on[event]];
      if (rules != nullptr && rules->route == 0) {
        add_route(*rules, fmt::format("{}/{}/{}", program.name, state.name, event_name(program, event)));
      }
      tables_.dispatch.push_back(rules == nullptr ? device::Route{0} : rules->route);
    }
    for (const std::string* name : {&state.name, &state.effect, &state.queue}) intern(*name);
    for (const std::string& arg : state.args) intern(arg);
  }
}

void Library::link_events(const Program& program) {
  const uint32_t slots = event_slots(program);
  tables_.events.resize(tables_.events.size() + slots);
  const auto table = std::span(tables_.events).last(slots);
  uint16_t number = bytecode::kBuiltinEvents;
  for (const Event& event : program.events) {
    device::EventEntry entry{intern(event.name), number++, size_of(event.fields), {}};
    for (size_t i = 0; i < event.fields.size(); ++i) entry.fields[i] = intern(event.fields[i]);
    uint32_t slot = entry.name % slots;
    while (table[slot].name != 0) slot = (slot + 1) % slots;
    table[slot] = entry;
  }
}

void Library::publish(const Version& version) {
  const Program& program = version.outline.program;
  const uint32_t index = size_of(versions_) - 1;
  shm::Catalog::Version& entry = catalog_.versions[index];
  entry = {version.name, static_cast<uint16_t>(program.vars.size()), version.number, {}};
  for (size_t i = 0; i < program.vars.size(); ++i) entry.vars[i] = names_.at(program.vars[i].name);

  uint32_t next_state = tables_.versions[index].first_state;
  for (const State& state : program.states) {
    shm::Catalog::State& shown = catalog_.states[next_state++];
    shown = {index, names_.at(state.name), names_.at(state.effect), names_.at(state.queue), {}};
    for (size_t i = 0; i < state.args.size(); ++i) shown.args[i] = names_.at(state.args[i]);
  }
  publish_names();
  tables_.newest[version.name] = static_cast<uint16_t>(index + 1);
}

void Library::publish_names() {
  for (const auto& [text, name] : names_) {
    if (name >= published_names_) std::ranges::copy(text, catalog_.names[name].begin());
  }
  published_names_ = size_of(names_);
  // Pairs with the acquire in `Channel::find_name`.
  shm::store(catalog_.name_count, published_names_, std::memory_order_release);
}

}  // namespace agentgpu::program
