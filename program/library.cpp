#include "program/library.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "program/verify.hpp"

namespace agentgpu::program {

device::Space Library::add_space(shm::Catalog& catalog, const Quota& quota, const Commit& commit) {
  if (spaces_.size() == limits::kSpaces) {
    throw LibraryFull(fmt::format("the daemon has its limit of {} namespaces", limits::kSpaces));
  }
  const auto space = static_cast<device::Space>(spaces_.size());
  spaces_.push_back({&catalog, {}});
  names_.add_space(catalog);
  tables_.spaces.emplace_back();
  set_quota(space, quota);
  try {
    if (commit) commit();
  } catch (...) {
    spaces_.pop_back();
    names_.drop_last_space();
    tables_.spaces.pop_back();
    throw;
  }
  return space;
}

void Library::set_quota(device::Space space, const Quota& quota) {
  spaces_.at(space).quota = quota;
  tables_.spaces[space].sessions_max = quota.sessions;
  tables_.spaces[space].parts = quota.parts;
}

bool Library::has_queue(device::Space space, device::Queue queue) const {
  return names_.queue(queue) != nullptr && names_.queue(queue)->space == space;
}

const NameRecord& Library::name_of(const Version& version) const {
  return names_.of(version.space)[tables_.labels[version.first_state].program];
}

bool Library::is_current(const Version& version) const {
  return tables_.names[device::name_index(version.space, name_of(version).number)].newest ==
         version.index + 1;
}

const Version* Library::find(device::Space space, const std::string& name, uint32_t number) const {
  const auto found = std::ranges::find_if(versions_, [&](const Version& version) {
    return version.space == space && (number == 0 ? is_current(version) : version.number == number) &&
           version.outline.name == name;
  });
  return found != versions_.end() ? &*found : nullptr;
}

Loaded Library::load(device::Space space, const Program& program, size_t text_bytes, const Commit& commit) {
  verify(program);
  Version version = linker_.prepare(program);
  if (const Version* current = find(space, program.name); current != nullptr && current->matches(version))
    return {program.name, current->number, false, current->index};
  version.space = space;
  version.text_bytes = text_bytes;
  return add(std::move(version), {}, commit);
}

Loaded Library::restore(device::Space space, const Program& program, size_t text_bytes,
                        const Provenance& provenance) {
  Version version = linker_.prepare(program);
  version.space = space;
  version.text_bytes = text_bytes;
  return add(std::move(version), provenance, {});
}

// Linking the versions has interned all that they use.
std::vector<NameRecord> Library::free_unused_names(std::span<const device::Queue> served) {
  for (const device::Queue queue : served) {
    if (const NameRecord* name = names_.queue(queue)) names_.intern_queue(name->space, name->text);
  }
  return names_.free_unused();
}

// Clients see nothing before `publish`, which cannot fail.
Loaded Library::add(Version version, const Provenance& provenance, const Commit& commit) {
  check_room(versions_.size() + 1, limits::kVersions, "program versions");
  version.number = provenance.number.value_or(next_number(version));
  version.index = static_cast<uint32_t>(std::ranges::find(tables_.versions, 0, &device::VersionEntry::open) -
                                        tables_.versions.begin());
  version.first_state = room_for(version, provenance.first_state);
  const Version& added = versions_.emplace_back(std::move(version));
  try {
    link(added);
    check_quota(added.space);
    if (commit) commit();
  } catch (...) {
    versions_.pop_back();
    names_.discard_draft();
    relink();
    throw;
  }
  publish(added);
  return {added.outline.name, added.number, true, added.index};
}

// A name's numbers never repeat: its highest version is loaded still, or was unloaded.
uint32_t Library::next_number(const Version& version) const {
  if (const Version* current = find(version.space, version.outline.name)) return current->number + 1;
  return names_.of(version.space)[names_.find(version.space, version.outline.name).value_or(0)].unloaded + 1;
}

// The first run of free states that is long enough, unless a place is given.
uint32_t Library::room_for(const Version& version, std::optional<uint32_t> first_state) const {
  const size_t count = version.outline.states.size();
  uint32_t first = first_state.value_or(0);
  for (uint32_t at = first; at < first + count && at < tables_.states.size();) {
    const device::StateEntry& state = tables_.states[at++];
    if (state.state_count == 0) continue;
    if (first_state) throw LibraryFull("its states' numbers are another program's");
    first = at = state.first_state + state.state_count;
  }
  check_room(first + count, limits::kLoadedStates, "states");
  return first;
}

// What versions share counts for the first of them.
void Library::link(const Version& version) {
  const size_t routes_before = linker_.route_count();
  const size_t bytes_before = linker_.table_bytes();
  linker_.link(version);
  Use& use = spaces_[version.space].use;
  ++use.versions;
  use.states += version.outline.states.size();
  use.routes += linker_.route_count() - routes_before;
  use.table_bytes += linker_.table_bytes() - bytes_before;
  use.text_bytes += version.text_bytes;

  const NameRecord& name = name_of(version);
  tables_.names[device::name_index(version.space, name.number)].newest =
      version.number > name.unloaded ? static_cast<uint16_t>(version.index + 1) : 0;
}

void Library::relink() {
  for (Namespace& space : spaces_) space.use = {};
  for (device::NameEntry& name : tables_.names) name.newest = 0;
  linker_.rebuild([this] {
    for (const Version& version : versions_) link(version);
  });
}

void Library::check_quota(device::Space space) const {
  size_t text_bytes = 0;
  for (const Namespace& each : spaces_) text_bytes += each.use.text_bytes;
  check_room(linker_.table_bytes(), limits::kTableBytes, "bytes of code and dispatch tables");
  check_room(text_bytes, limits::kTextBytes, "bytes of program text");

  const auto check = [](size_t used, size_t quota, std::string_view what) {
    if (used <= quota) return;
    throw LibraryFull(
        fmt::format("loading this program would pass your namespace's quota of {} {}", quota, what));
  };
  const auto& [catalog, quota, use] = spaces_[space];
  check(use.versions, quota.programs, "program versions");
  check(use.states, limits::kLoadedStates / quota.parts, "states");
  check(use.routes, limits::kRoutes / quota.parts, "routes");
  check(names_.queue_count(space), limits::kQueues / quota.parts, "queues");
  check(use.table_bytes, limits::kTableBytes / quota.parts, "bytes of code and dispatch tables");
  check(use.text_bytes, limits::kTextBytes / quota.parts, "bytes of program text");
}

void Library::unload(const Version& version, const Commit& commit) {
  const shm::Name name = name_of(version).number;
  names_.set_unloaded(version.space, name, version.number);
  uint16_t& newest = tables_.names[device::name_index(version.space, name)].newest;
  const uint16_t before = std::exchange(newest, 0);
  try {
    if (commit) commit();
  } catch (...) {
    names_.discard_draft();
    newest = before;
    throw;
  }
  names_.publish_draft();
}

void Library::free(std::span<const uint32_t> indexes) {
  std::erase_if(versions_,
                [&](const Version& version) { return std::ranges::count(indexes, version.index) > 0; });
  relink();
}

void Library::publish(const Version& version) {
  const Program& program = version.outline;
  const auto number_of = [&](const std::string& text) { return names_.intern(version.space, text); };
  shm::Catalog& catalog = *spaces_[version.space].catalog;
  shm::Catalog::Version& entry = catalog.versions[version.index];
  entry = {number_of(program.name), static_cast<uint16_t>(program.vars.size()), version.number, {}};
  for (size_t i = 0; i < program.vars.size(); ++i) entry.vars[i] = number_of(program.vars[i].name);

  for (uint32_t number = version.first_state; const State& state : program.states) {
    shm::Catalog::State& shown = catalog.states[number++];
    shown = {version.index, number_of(state.name), number_of(state.effect), number_of(state.queue), {}};
    for (size_t i = 0; i < state.args.size(); ++i) shown.args[i] = number_of(state.args[i]);
  }
  names_.publish_draft();
}

}  // namespace agentgpu::program
