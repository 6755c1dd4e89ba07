#include "store/layout.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "journal/format.hpp"
#include "store/schema.hpp"

namespace agentgpu::store {
namespace {

namespace fs = std::filesystem;

constexpr const char* kInner = "journal";
// In the inner folder's place, it keeps an earlier release from starting on an empty journal there.
constexpr std::string_view kNotice = "The journal is now in the folder that holds this file.\n";

bool has_journal(const fs::path& folder) {
  return fs::is_directory(folder) && std::any_of(fs::directory_iterator(folder), {}, [](const auto& entry) {
           return journal::generation_of(entry.path().filename().native()).has_value();
         });
}

}  // namespace

std::string journal_folder(const std::string& folder) {
  const fs::path inner = fs::path(folder) / kInner;
  return has_journal(inner) && !has_journal(folder) ? inner.native() : folder;
}

void flatten(journal::Disk& folder) {
  const fs::path inner = fs::path(folder.path()) / kInner;
  const std::string marker = journal::temporary_name(kInner);
  const bool has_begun = fs::exists(fs::path(folder.path()) / marker);
  if (!has_begun && !has_journal(inner)) return;
  if (!has_begun && (has_journal(folder.path()) || fs::exists(path_in(folder.path())))) {
    throw std::runtime_error(
        fmt::format("{} and {} each hold a journal; move the one that is not wanted away", folder.path(),
                    inner.native()));
  }
  if (fs::is_directory(inner)) {
    const auto from = journal::open_folder(inner, journal::Use::kOwn);
    folder.create(marker)->commit(0, kNotice);
    folder.sync();
    for (const std::string& name : from->list()) folder.rename(fmt::format("{}/{}", kInner, name), name);
    folder.sync();
    fs::remove(inner);
  }
  folder.rename(marker, kInner);
  folder.sync();
}

}  // namespace agentgpu::store
