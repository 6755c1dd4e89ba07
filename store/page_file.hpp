// Where a store keeps its pages if it has no file, and the SQLite VFS that puts them there.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <string>

#include "store/scrubbing.hpp"

struct sqlite3_vfs;  // NOLINT(readability-identifier-naming)

namespace agentgpu::store {

// Pages are numbered from 0. After any exception it must be replaced.
class PageFile {
 public:
  virtual ~PageFile() = default;

  [[nodiscard]] virtual std::string path() const = 0;
  [[nodiscard]] virtual uint32_t page_count() const = 0;
  // The page is valid until the next call.
  virtual const Page& read(uint32_t number) = 0;

  virtual void write(uint32_t number, const Page& page) = 0;
  virtual void truncate(uint32_t page_count) = 0;
  // Makes all changes since the last one durable, or none of them.
  virtual void commit() = 0;
  // The same, and leaves no earlier version of any page.
  virtual void checkpoint() = 0;
};

// For one database, whose rollback journal must be in memory. SQLite's syncs do nothing: the caller commits.
class PageFileSystem {
 public:
  explicit PageFileSystem(PageFile& pages);
  PageFileSystem(const PageFileSystem&) = delete;
  PageFileSystem& operator=(const PageFileSystem&) = delete;
  ~PageFileSystem();

  [[nodiscard]] const char* name() const { return name_.c_str(); }
  // An exception can't pass through SQLite, which is told of an I/O error instead.
  void throw_if_failed() const;

 private:
  struct File;

  PageFile& pages_;
  std::string name_;
  std::unique_ptr<sqlite3_vfs> system_;
  std::exception_ptr failure_;
};

}  // namespace agentgpu::store
