#include "core/registry.hpp"

namespace agentgpu::core {
namespace {

template <typename T>
void commit_with(std::vector<T>& entries, T entry, const program::Library::Commit& commit) {
  entries.push_back(std::move(entry));
  try {
    if (commit) commit();
  } catch (...) {
    entries.pop_back();
    throw;
  }
}

}  // namespace

device::Space Registry::add_space(const std::string& name, const program::Quota& quota,
                                  const program::Library::Commit& commit) {
  Namespace space{name, shm::create_memfd("agentgpu-catalog", sizeof(shm::Catalog)), {}};
  space.catalog = {space.catalog_memfd, shm::Access::kReadWrite};
  shm::seal_writes(space.catalog_memfd);
  return library.add_space(*space.catalog, quota, [&] { commit_with(spaces, std::move(space), commit); });
}

program::Loaded Registry::load(device::Space space, const program::Program& program, std::string_view text,
                               const program::Library::Commit& commit) {
  return library.load(space, program, text.size(), [&] {
    commit_with(sources, {space, library.tables().versions.back().first_state, std::string(text)}, commit);
  });
}

}  // namespace agentgpu::core
