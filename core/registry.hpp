// The state that the host holds, beside the engine's: namespaces, programs and clients.
#pragma once

#include <map>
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

// A program's version, as the journal keeps it.
struct Source {
  device::Space space;
  uint32_t first_state;
  std::string text;
};

struct Registry {
  // As the library's, and `commit` finds the new entry in place.
  device::Space add_space(const std::string& name, const program::Quota& quota,
                          const program::Library::Commit& commit = {});
  program::Loaded load(device::Space space, const program::Program& program, std::string_view text,
                       const program::Library::Commit& commit = {});

  std::vector<Namespace> spaces;
  program::Library library;
  std::vector<Source> sources;         // As the tables' versions.
  std::map<uint32_t, Client> clients;  // By port.
};

}  // namespace agentgpu::core
