// The state that the host holds, beside the engine's: namespaces, programs and clients.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/client.hpp"
#include "program/library.hpp"
#include "shm/catalog.hpp"

namespace agentgpu::core {

struct Namespace {
  std::string name;
  shm::Descriptor catalog_memfd;  // Sealed: whoever gets it can only read.
  shm::Mapped<shm::Catalog> catalog;
};

// What a journal needs of a version, besides what the library has.
struct Source {
  uint32_t serial = 0;  // Counts loads, to tell apart versions that reuse the same state numbers.
  std::string text;
};

struct Registry {
  // These wrap the library's functions. `commit` is called with the new entry already in the registry.
  device::Space add_space(const std::string& name, const program::Quota& quota,
                          const program::Library::Commit& commit = {});
  program::Loaded load(device::Space space, const program::Program& program, std::string_view text,
                       const program::Library::Commit& commit = {});
  void keep(uint32_t index, Source source);
  void free(std::span<const uint32_t> indexes);

  // A state's number in a journal, or -1 for none.
  [[nodiscard]] int64_t stored_state(uint32_t state) const {
    if (state == shm::kNoState) return -1;
    return int64_t{sources[library.tables().labels[state].version].serial} * limits::kLoadedStates + state;
  }

  // Those of a state's version, in the order of their declaration.
  [[nodiscard]] std::span<const device::VarEntry> vars_of(uint32_t state) const {
    const device::Tables& tables = library.tables();
    const device::VersionEntry& version = tables.versions[tables.labels[state].version];
    return std::span(tables.vars).subspan(version.first_var, version.declared_count());
  }

  std::vector<Namespace> spaces;
  program::Library library;
  std::vector<Source> sources;  // By the version's index in the tables.
  uint32_t next_serial = 1;
  std::map<uint32_t, Client> clients;  // By port.
};

}  // namespace agentgpu::core
