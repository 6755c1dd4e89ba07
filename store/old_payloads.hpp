// Checks and copies the payloads of store format 1, which a Python runtime kept in a file of its own. That
// file is part of a state folder until the package has migrated it, which leaves it empty and with a higher
// version.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace agentgpu::store {

inline constexpr std::string_view kOldFileName = "payloads.sqlite";

inline std::string old_path_in(const std::string& folder) { return folder + "/" + std::string(kOldFileName); }

// These take no lock and change nothing in `folder`. They throw `Damage`.
bool has_old_payloads(const std::string& folder);
// Returns how many there are.
uint64_t verify_old_payloads(const std::string& folder);
// Copies those that can be read into one synced file, and returns whether that was all.
bool copy_old_payloads(const std::string& folder, const std::string& new_folder);

}  // namespace agentgpu::store
