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
    most = std::max(
        most, state.args.size() + (state.times_delivery ? 1 : 0) + device::answered_words(state.copies_max));
  }
  const bool has_queues =
      std::ranges::any_of(program.states, [](const State& s) { return !s.queue.empty(); });
  return static_cast<uint16_t>(program.vars.size() + most + (has_queues ? device::kQueueWords : 0));
}

// An upper bound on the instructions of one step: its rules, each automatic move, and coming to rest.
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

}  // namespace

Library::Library() {
  // Route 0 has code like any other, so the scheduler need not treat it apart.
  const auto unused = bytecode::Operand::of(bytecode::kFrame, bytecode::kPending);
  tables_.code = {bytecode::Instruction{bytecode::Op::kNoMatch, {}, unused, unused}.to_word()};
  tables_.route_code = {0};
  route_labels_ = {""};
}

device::Space Library::add_space(shm::Catalog& catalog, const Quota& quota, const Commit& commit) {
  if (spaces_.size() == limits::kSpaces) {
    throw LibraryFull(fmt::format("the daemon has its limit of {} namespaces", limits::kSpaces));
  }
  space_ = static_cast<device::Space>(spaces_.size());
  spaces_.push_back({&catalog, {}});
  const auto fit_tables = [this] {
    tables_.spaces.resize(spaces_.size());
    tables_.names.resize(spaces_.size() * limits::kNames);
  };
  try {
    fit_tables();
    set_quota(space_, quota);
    intern("");
    if (commit) commit();
  } catch (...) {
    spaces_.pop_back();
    fit_tables();
    throw;
  }
  publish_names();
  return space_;
}

void Library::set_quota(device::Space space, const Quota& quota) {
  spaces_.at(space).quota = quota;
  tables_.spaces[space].sessions_max = quota.sessions;
  tables_.spaces[space].parts = quota.parts;
}

bool Library::has_queue(device::Space space, device::Queue queue) const {
  return queue >= 1 && queue <= queue_names_.size() && queue_names_[queue - 1] / limits::kNames == space;
}

Loaded Library::load(device::Space space, const Program& program, size_t text_bytes, const Commit& commit) {
  verify(program);
  space_ = space;
  const Mark before = mark();
  const Use total_before = total_use();
  Loaded loaded;
  try {
    loaded = link(program);
    if (!loaded.is_new) return loaded;
    charge(total_before, text_bytes);
    if (commit) commit();
  } catch (...) {
    roll_back(before);
    throw;
  }
  publish(versions_.back());
  return loaded;
}

Library::Use Library::total_use() const {
  size_t text_bytes = 0;
  for (const Namespace& space : spaces_) text_bytes += space.use.text_bytes;
  return {versions_.size(),
          tables_.states.size(),
          tables_.route_code.size(),
          queue_names_.size(),
          std::span(tables_.code).size_bytes() + std::span(tables_.dispatch).size_bytes(),
          text_bytes};
}

// Counts what the last link added against the daemon's limits and the namespace's.
void Library::charge(const Use& before, size_t text_bytes) {
  Use total = total_use();
  total.text_bytes += text_bytes;
  Namespace& space = spaces_[space_];
  const auto count = [&](size_t Use::*part, size_t limit, size_t quota, std::string_view what) {
    check_room(total.*part, limit, what);
    space.use.*part += total.*part - before.*part;
    if (space.use.*part <= quota) return;
    throw LibraryFull(
        fmt::format("loading this program would pass your namespace's quota of {} {}", quota, what));
  };
  const auto share = [&](size_t Use::*part, size_t limit, std::string_view what) {
    count(part, limit, limit / space.quota.parts, what);
  };
  count(&Use::versions, limits::kVersions, space.quota.programs, "program versions");
  share(&Use::states, limits::kLoadedStates, "states");
  share(&Use::routes, limits::kRoutes, "routes");
  share(&Use::queues, limits::kQueues, "queues");
  share(&Use::table_bytes, limits::kTableBytes, "bytes of code and dispatch tables");
  share(&Use::text_bytes, limits::kTextBytes, "bytes of program text");
}

Library::Mark Library::mark() const {
  return {tables_.code.size(),     tables_.route_code.size(),
          tables_.dispatch.size(), tables_.states.size(),
          tables_.events.size(),   tables_.vars.size(),
          tables_.versions.size(), queue_names_.size(),
          spaces_.at(space_).use,  tables_.spaces[space_].step_work};
}

void Library::roll_back(const Mark& mark) {
  for (; versions_.size() > mark.versions; versions_.pop_back()) {
    entry_of(versions_.back().name).newest = versions_.back().previous;
  }
  for (; queue_names_.size() > mark.queues; queue_names_.pop_back())
    tables_.names[queue_names_.back()].queue = 0;
  tables_.spaces[space_].step_work = mark.step_work;
  tables_.code.resize(mark.code);
  tables_.route_code.resize(mark.routes);
  tables_.dispatch.resize(mark.dispatch);
  tables_.states.resize(mark.states);
  tables_.events.resize(mark.events);
  tables_.vars.resize(mark.vars);
  tables_.versions.resize(mark.versions);
  route_labels_.resize(mark.routes);
  Namespace& space = spaces_[space_];
  space.use = mark.use;
  std::erase_if(space.names, [&space](const auto& entry) { return entry.second >= space.published_names; });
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
  version.previous = entry_of(version.name).newest;
  if (version.previous != 0) {
    const Version& newest = versions_[version.previous - 1];
    if (newest.outline == version.outline) return {program.name, newest.number, false, version.previous - 1U};
    version.number = newest.number + 1;
  }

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
  tables_.spaces[space_].step_work = std::max(tables_.spaces[space_].step_work, step_work(program));

  Loaded loaded{program.name, version.number, true, size_of(versions_)};
  entry_of(version.name).newest = static_cast<uint16_t>(loaded.index + 1);
  versions_.push_back(std::move(version));
  return loaded;
}

shm::Name Library::intern(const std::string& name) {
  auto& names = spaces_[space_].names;
  if (const auto found = names.find(name); found != names.end()) return found->second;
  check_room(names.size() + 1, limits::kNames, "names");
  return names.emplace(name, static_cast<shm::Name>(names.size())).first->second;
}

device::NameEntry& Library::entry_of(shm::Name name) {
  return tables_.names[device::name_index(space_, name)];
}

device::Queue Library::queue_of(const std::string& name) {
  if (name.empty()) return 0;
  device::NameEntry& entry = entry_of(intern(name));
  if (entry.queue == 0) {
    queue_names_.push_back(&entry - tables_.names.data());
    entry.queue = static_cast<device::Queue>(queue_names_.size());
  }
  return entry.queue;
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
                              .queue = queue_of(state.queue),
                              .var_count = static_cast<uint8_t>(program.vars.size()),
                              .arg_count = static_cast<uint8_t>(state.args.size()),
                              .is_final = state.is_final,
                              .has_timeout = state.has_timeout,
                              .times_delivery = state.times_delivery,
                              .has_report = state.has_report()});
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
  shm::Catalog& catalog = *spaces_[space_].catalog;
  const auto& names = spaces_[space_].names;
  shm::Catalog::Version& entry = catalog.versions[index];
  entry = {version.name, static_cast<uint16_t>(program.vars.size()), version.number, {}};
  for (size_t i = 0; i < program.vars.size(); ++i) entry.vars[i] = names.at(program.vars[i].name);

  uint32_t next_state = tables_.versions[index].first_state;
  for (const State& state : program.states) {
    shm::Catalog::State& shown = catalog.states[next_state++];
    shown = {index, names.at(state.name), names.at(state.effect), names.at(state.queue), {}};
    for (size_t i = 0; i < state.args.size(); ++i) shown.args[i] = names.at(state.args[i]);
  }
  publish_names();
}

void Library::publish_names() {
  Namespace& space = spaces_[space_];
  for (const auto& [text, name] : space.names) {
    if (name >= space.published_names) std::ranges::copy(text, space.catalog->names[name].begin());
  }
  space.published_names = size_of(space.names);
  // Pairs with the acquire in `Channel::find_name`.
  shm::store(space.catalog->name_count, space.published_names, std::memory_order_release);
}

}  // namespace agentgpu::program
