// The store's file and its tables. This is a stored format: docs/reference/store-format.md describes it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "store/sqlite.hpp"

namespace agentgpu::store {

inline constexpr int64_t kFormatVersion = 3;
inline constexpr std::string_view kFileName = "store.sqlite";

// What a row counts against its namespace's quota, beyond its texts and data.
inline constexpr int64_t kPayloadRowBytes = 64;
inline constexpr int64_t kKeyRowBytes = 128;
inline constexpr int64_t kRunRowBytes = 512;
inline constexpr int64_t kLabelRowBytes = 64;

inline std::string path_in(const std::string& folder) { return folder + "/" + std::string(kFileName); }

// False for a file with nothing in it yet. Throws if it is another program's, or of a format that
// can't be upgraded.
bool has_tables(Database& database);

// Sets a connection up for writing, and makes the tables if there are none, or upgrades them.
void prepare_to_write(Database& database);

}  // namespace agentgpu::store
