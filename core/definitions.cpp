#include "core/definitions.hpp"

#include "program/compile.hpp"

namespace agentgpu::core {

void Definitions::add_space(Fields fields) {
  const auto stored = narrow<uint8_t>(fields.numbers<1>()[0]);
  if (spaces_[stored] != 0) return;
  require(may_renumber_ || stored == registry_.spaces.size(), "a namespace is out of order");
  spaces_[stored] = static_cast<int16_t>(registry_.add_space(std::string(fields.rest()), {}) + 1);
}

void Definitions::add_program(Fields fields) {
  const auto numbers = fields.numbers<record::kProgramFields>();
  const device::Space owner = space(numbers[record::kProgramSpace]);
  const auto stored = narrow<uint32_t>(numbers[record::kFirstState], limits::kLoadedStates);
  if (stored < states_.size() && states_[stored].number != shm::kNoState) return;

  program::Loaded loaded;
  try {
    loaded = registry_.load(owner, program::compile(fields.rest(), "a stored program"), fields.rest());
  } catch (const std::runtime_error& error) {
    throw Nonsense(error.what());
  }
  const device::Tables& tables = registry_.library.tables();
  const device::VersionEntry& version = tables.versions[loaded.index];
  require(may_renumber_ || version.first_state == stored, "a program is out of order");

  const auto entries =
      std::span(tables.states).subspan(version.first_state, tables.states[version.first_state].state_count);
  const bool has_queues =
      std::ranges::any_of(entries, [](const device::StateEntry& entry) { return entry.queue != 0; });
  states_.resize(std::max(states_.size(), stored + entries.size()));
  for (uint32_t i = 0; i < entries.size(); ++i) {
    states_[stored + i] = {
        .number = version.first_state + i,
        .words_max = static_cast<uint16_t>(version.session_words - (has_queues ? device::kQueueWords : 0)),
        .pool = static_cast<uint8_t>(device::pool_for(version.session_words)),
        .space = owner,
        .entry = entries[i]};
  }
}

}  // namespace agentgpu::core
