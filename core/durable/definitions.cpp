#include "core/durable/definitions.hpp"

#include "program/compile.hpp"

namespace agentgpu::core {
namespace {

constexpr int64_t kStoredStateMax = (int64_t{UINT32_MAX} - 1) * limits::kLoadedStates;

}  // namespace

program::NameRecord read_name(Decoder record) {
  const auto numbers = record.numbers<record::kNameFields>();
  return {narrow<device::Space>(numbers[record::kNameSpace]),
          narrow<shm::Name>(numbers[record::kNameNumber], limits::kNames - 1), std::string(record.rest()),
          narrow<device::Queue>(numbers[record::kNameQueue]), narrow<uint32_t>(numbers[record::kUnloaded])};
}

void StoredPrograms::read(Decoder record, size_t block) {
  if (record.kind() == record::Kind::kProgram) {
    const auto numbers = record.numbers<record::kProgramFields>();
    StoredProgram& program = (*this)[narrow<int64_t>(numbers[record::kFirstState], kStoredStateMax)];
    program.space = numbers[record::kProgramSpace];
    program.text = record.rest();
    program.block = block;
    return;
  }
  const auto numbers = record.numbers<record::kVersionFields>();
  const auto found = find(numbers[record::kVersionState]);
  if (found == end()) return;  // Its text was in a block that a salvage has passed over.
  const auto number = narrow<uint32_t>(numbers[record::kVersionNumber]);
  found->second.is_freed |= number == 0;
  if (number != 0) found->second.number = number;
}

void Definitions::add_space(Decoder record) {
  const auto stored = narrow<uint8_t>(record.numbers<1>()[0]);
  if (spaces_[stored] != 0) return;
  require(may_renumber_ || stored == registry_.spaces.size(), "a namespace is out of order");
  spaces_[stored] = static_cast<int16_t>(registry_.add_space(std::string(record.rest()), {}) + 1);
}

void Definitions::add_name(Decoder record) {
  program::NameRecord name = read_name(record);
  name.space = space(name.space);
  require(registry_.library.restore(name), "a name is malformed");
}

bool Definitions::add_program(int64_t first_state, const StoredProgram& stored) {
  const auto serial = static_cast<uint32_t>(first_state / limits::kLoadedStates);
  registry_.next_serial = serial + 1;
  if (stored.is_freed) return true;

  const device::Space owner = space(stored.space);
  program::Library& library = registry_.library;
  const auto name_count = [&] { return library.names().count(owner) + library.tables().queue_count; };
  const size_t names_before = name_count();
  program::Provenance provenance{stored.number, first_state % limits::kLoadedStates};
  if (may_renumber_) provenance.first_state.reset();
  program::Loaded loaded;
  try {
    loaded = library.restore(owner, program::compile(stored.text, "a stored program"), stored.text.size(),
                             provenance);
  } catch (const std::runtime_error& error) {
    throw BadRecord(error.what());
  }
  registry_.keep(loaded.index, {serial, std::string(stored.text)});
  add_states(first_state, owner, library.tables().versions[loaded.index]);
  return name_count() == names_before;
}

void Definitions::add_states(int64_t first_stored, device::Space owner, const device::VersionEntry& version) {
  const device::Tables& tables = registry_.library.tables();
  const auto entries =
      std::span(tables.states).subspan(version.first_state, tables.states[version.first_state].state_count);
  const bool has_queues =
      std::ranges::any_of(entries, [](const device::StateEntry& entry) { return entry.queue != 0; });
  const size_t first = first_stored % limits::kLoadedStates;
  states_.resize(std::max(states_.size(), first + entries.size()));
  for (uint32_t i = 0; i < entries.size(); ++i) {
    states_[first + i] = {
        .stored = first_stored + i,
        .number = version.first_state + i,
        .words_max = static_cast<uint16_t>(version.session_words - (has_queues ? device::kQueueWords : 0) -
                                           device::role_words(version.role)),
        .pool = static_cast<uint8_t>(device::pool_for(version.session_words)),
        .space = owner,
        .entry = entries[i]};
  }
}

}  // namespace agentgpu::core
