// A state folder has its files at the top. With journal format 1, a Python runtime kept them in `journal/`.
#pragma once

#include <string>

#include "journal/disk.hpp"

namespace agentgpu::store {

// Where a folder's journal is, for those who only read it: there, or still in `journal/`.
std::string journal_folder(const std::string& folder);

// Moves them up in a folder that the caller owns. After a crash, the next call finishes that. Throws if a
// daemon is using them, or if there are two journals.
void flatten(journal::Disk& folder);

}  // namespace agentgpu::store
