// Finds and migrates the old layout of a state folder. With journal format 1, a Python runtime kept the
// journal in a subfolder `journal/`; now all files are at the top.
#pragma once

#include <string>

#include "journal/disk.hpp"

namespace agentgpu::store {

// Where a folder's journal is, for those who only read it: there, or still in `journal/`.
std::string journal_folder(const std::string& folder);

// Moves the journal's files to the top of a folder that the caller owns. After a crash, the next call
// finishes that. Throws if a daemon is using them, or if there are two journals.
void flatten(journal::Disk& folder);

}  // namespace agentgpu::store
