#include "store/scrubbing.hpp"

#include <sqlite3.h>

#include <algorithm>
#include <cstring>
#include <mutex>

namespace agentgpu::store {
namespace {

sqlite3_vfs* const usual_system = sqlite3_vfs_find(nullptr);
sqlite3_io_methods usual_methods;

int write_scrubbed(sqlite3_file* file, const void* bytes, int count, sqlite3_int64 offset) {
  if (count != kPageBytes) return usual_methods.xWrite(file, bytes, count, offset);
  Page page;
  std::memcpy(page.data(), bytes, page.size());
  scrub(page);
  return usual_methods.xWrite(file, page.data(), count, offset);
}

// The log's pages have checksums, and are left as they are. A purge empties the log.
int open_scrubbed(sqlite3_vfs* /*own*/, const char* name, sqlite3_file* file, int flags, int* flags_given) {
  const int result = usual_system->xOpen(usual_system, name, file, flags, flags_given);
  if (result != SQLITE_OK || (flags & SQLITE_OPEN_MAIN_DB) == 0) return result;
  static const sqlite3_io_methods kMethods = [file] {
    sqlite3_io_methods methods = usual_methods = *file->pMethods;
    methods.xWrite = write_scrubbed;
    return methods;
  }();
  file->pMethods = &kMethods;
  return SQLITE_OK;
}

}  // namespace

// The layout is that of "B-tree Pages" in SQLite's "Database File Format".
void scrub(Page& page) {
  constexpr unsigned char kTableLeaf = 13;
  constexpr size_t kLeafHeaderBytes = 8;
  if (page[0] != kTableLeaf) return;
  const auto number_at = [&page](size_t at) { return size_t{page[at]} << 8 | page[at + 1]; };
  const size_t pointers_end = kLeafHeaderBytes + 2 * number_at(3);
  const size_t cells_start = std::min(number_at(5), page.size());
  if (pointers_end < cells_start) std::fill(page.begin() + pointers_end, page.begin() + cells_start, 0);
}

const char* scrubbing_file_system() {
  static sqlite3_vfs system = *usual_system;
  static std::once_flag registered;
  std::call_once(registered, [] {
    system.zName = "agentgpu";
    system.xOpen = open_scrubbed;
    sqlite3_vfs_register(&system, 0);
  });
  return system.zName;
}

}  // namespace agentgpu::store
