#include "store/page_file.hpp"

#include <fmt/core.h>
#include <sqlite3.h>

#include <cstring>

namespace agentgpu::store {

struct PageFileSystem::File {
  sqlite3_file base;
  PageFileSystem* system;

  template <typename Work>
  static int with_pages(sqlite3_file* file, Work work) {
    PageFileSystem& system = *reinterpret_cast<File*>(file)->system;
    try {
      return work(system.pages_);
    } catch (...) {
      system.failure_ = std::current_exception();
      return SQLITE_IOERR;
    }
  }

  static int read(sqlite3_file* file, void* to, int count, sqlite3_int64 offset) {
    return with_pages(file, [=](PageFile& pages) {
      const auto number = static_cast<uint32_t>(offset / kPageBytes);
      if (offset % kPageBytes + count > kPageBytes) return SQLITE_CORRUPT;
      const bool is_there = number < pages.page_count();
      Page page = is_there ? pages.read(number) : Page{};
      // These two bytes of the header ask for a write-ahead log, in a store that came from a folder.
      if (is_there && number == 0) page[18] = page[19] = 1;
      std::memcpy(to, &page[offset % kPageBytes], count);
      return is_there ? SQLITE_OK : SQLITE_IOERR_SHORT_READ;
    });
  }

  static int write(sqlite3_file* file, const void* from, int count, sqlite3_int64 offset) {
    return with_pages(file, [=](PageFile& pages) {
      if (count != kPageBytes || offset % kPageBytes != 0) return SQLITE_CORRUPT;
      Page page;
      std::memcpy(page.data(), from, page.size());
      scrub(page);
      pages.write(static_cast<uint32_t>(offset / kPageBytes), page);
      return SQLITE_OK;
    });
  }

  static int truncate(sqlite3_file* file, sqlite3_int64 bytes) {
    return with_pages(file, [=](PageFile& pages) {
      pages.truncate(static_cast<uint32_t>(bytes / kPageBytes));
      return SQLITE_OK;
    });
  }

  static int size(sqlite3_file* file, sqlite3_int64* bytes) {
    return with_pages(file, [=](const PageFile& pages) {
      *bytes = sqlite3_int64{pages.page_count()} * kPageBytes;
      return SQLITE_OK;
    });
  }

  static sqlite3_io_methods methods() {
    const auto succeed = [](auto... /*arguments*/) { return SQLITE_OK; };
    sqlite3_io_methods methods{};
    methods.iVersion = 1;
    methods.xRead = read;
    methods.xWrite = write;
    methods.xTruncate = truncate;
    methods.xFileSize = size;
    methods.xClose = methods.xDeviceCharacteristics = succeed;
    methods.xSync = methods.xLock = methods.xUnlock = succeed;
    methods.xCheckReservedLock = [](sqlite3_file*, int* is_locked) { return *is_locked = 0; };
    methods.xFileControl = [](sqlite3_file*, int, void*) { return SQLITE_NOTFOUND; };
    methods.xSectorSize = [](sqlite3_file*) { return int{kPageBytes}; };
    return methods;
  }

  static int open(sqlite3_vfs* system, const char* /*name*/, sqlite3_file* file, int flags,
                  int* flags_given) {
    static const sqlite3_io_methods kMethods = methods();
    file->pMethods = nullptr;
    if ((flags & SQLITE_OPEN_MAIN_DB) == 0) return SQLITE_CANTOPEN;
    *reinterpret_cast<File*>(file) = {{&kMethods}, static_cast<PageFileSystem*>(system->pAppData)};
    if (flags_given != nullptr) *flags_given = flags;
    return SQLITE_OK;
  }
};

// The usual one gives the clock and random numbers.
PageFileSystem::PageFileSystem(PageFile& pages)
    : pages_(pages),
      name_(fmt::format("agentgpu-{}", static_cast<void*>(this))),
      system_(std::make_unique<sqlite3_vfs>(*sqlite3_vfs_find(nullptr))) {
  system_->zName = name();
  system_->pAppData = this;
  system_->szOsFile = sizeof(File);
  system_->xOpen = File::open;
  system_->xAccess = [](sqlite3_vfs*, const char*, int, int* exists) { return *exists = 0; };
  system_->xDelete = [](sqlite3_vfs*, const char*, int) { return SQLITE_OK; };
  system_->xFullPathname = [](sqlite3_vfs*, const char* name, int room, char* full) {
    sqlite3_snprintf(room, full, "%s", name);
    return SQLITE_OK;
  };
  sqlite3_vfs_register(system_.get(), 0);
}

PageFileSystem::~PageFileSystem() { sqlite3_vfs_unregister(system_.get()); }

void PageFileSystem::throw_if_failed() const {
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace agentgpu::store
