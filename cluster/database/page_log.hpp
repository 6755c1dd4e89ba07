// What a commit has changed in the store's pages. Most commits change a few bytes in each of several pages.
//
// A page that is not in the log yet starts as zeros, so the log can be read without the pages themselves.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "store/page_file.hpp"

namespace agentgpu::cluster {

using Pages = std::map<uint32_t, store::Page>;

// Adds at least one change, so that a page of zeros is named too.
void log_changes(std::string& changes, uint32_t number, const store::Page& before, const store::Page& after);

// Returns false if they are not what `log_changes` writes.
bool apply_changes(std::string_view changes, Pages& pages);

}  // namespace agentgpu::cluster
