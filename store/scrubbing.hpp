// A SQLite VFS that wipes the unused middle of each page as it is written. `secure_delete` wipes a row where
// it is, but not the stale copies that rebalancing a B-tree leaves there in other pages.
#pragma once

#include <array>
#include <cstdint>

namespace agentgpu::store {

inline constexpr uint32_t kPageBytes = 4096;
using Page = std::array<unsigned char, kPageBytes>;

// Users' text is only in the leaves of tables, and in overflow pages, which SQLite wipes. A leaf starts with
// the byte 13. So would an overflow page that names a page past this number, at 832 GiB.
inline constexpr uint32_t kPagesMax = (13U << 24) - 1;

void scrub(Page& page);

// The name under which it is registered with SQLite.
const char* scrubbing_file_system();

}  // namespace agentgpu::store
