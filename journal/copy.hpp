// Copies a journal that may be growing, for a backup.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "journal/disk.hpp"

namespace agentgpu::journal {

// How the name of a file starts until all have been copied.
inline constexpr std::string_view kUnfinishedCopy = "copying-";

struct Source {
  std::string name;
  int descriptor;  // Readable; not closed, and its position stays.
  uint64_t bytes;  // As in Writer::files().
};

// The sources come oldest first, and `to` holds no journal. When this returns the copy is on disk. One that
// was interrupted never opens as a whole journal. Throws DiskError, or Damage if a source is damaged.
void copy_files(std::span<const Source> files, Disk& to);

}  // namespace agentgpu::journal
