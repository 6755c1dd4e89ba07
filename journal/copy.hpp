// Copies a state folder's files while they may be growing, and marks a copy that is not yet whole.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "journal/disk.hpp"

namespace agentgpu::journal {

// The prefix of each file's name until all have been copied.
inline constexpr std::string_view kUnfinishedCopy = "copying-";

struct Source {
  std::string name;
  int descriptor;  // Readable; not closed, and its position stays.
  uint64_t bytes;  // As in Writer::files().
};

// The sources come oldest first, and `to` holds no journal. When this returns the copy is on disk. One that
// was interrupted never opens as a whole journal. Throws DiskError, or Damage if a source is damaged.
void copy_files(std::span<const Source> files, Disk& to);

// Copies and syncs a file of any kind. Throws DiskError.
void copy_plain_file(const Source& file, Disk& to);

// Takes a folder that is empty or new, or in which a copy has failed before its first file. Until
// `finish_copy`, it opens neither as a whole state folder nor as an empty one.
std::unique_ptr<Disk> begin_copy(const std::string& path);
void finish_copy(Disk& copy);
void refuse_unfinished_copy(Disk& folder);

}  // namespace agentgpu::journal
