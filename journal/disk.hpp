// The interface to a folder and its files, so that the tests can put a simulated disk in its place.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace agentgpu::journal {

// A read, write or sync failed. What() names the file and the cause.
class DiskError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Open for writing. It may pass between threads while no commit is in flight.
class File {
 public:
  // Waits for a commit in flight.
  virtual ~File() = default;

  // A crash may undo these, in whole or in part, until a later commit has finished.
  virtual void write(uint64_t offset, std::string_view bytes) = 0;
  virtual void truncate(uint64_t bytes) = 0;

  // A write and then a sync of the file. One at a time, and the bytes stay put until it has finished.
  virtual void start_commit(uint64_t offset, std::string_view bytes) = 0;
  // Returns whether it has, after waiting up to `wait_ns`; without end if that is negative.
  virtual bool finish_commit(int64_t wait_ns) = 0;

  virtual void commit(uint64_t offset, std::string_view bytes) {
    start_commit(offset, bytes);
    finish_commit(-1);
  }
};

class Disk {
 public:
  struct Contents {
    std::string_view bytes;
    std::shared_ptr<const void> owner;
  };

  virtual ~Disk() = default;

  [[nodiscard]] virtual std::string path() const = 0;
  // "io_uring" or "plain".
  [[nodiscard]] virtual std::string_view io_name() const = 0;
  // For a new file's salt. A simulation takes it from its seed.
  virtual uint64_t random();

  // Throws DiskError if a new process would not find the file that was last opened or created.
  virtual void require_in_place() {}

  virtual std::vector<std::string> list() = 0;
  virtual Contents read(const std::string& name) = 0;
  virtual std::unique_ptr<File> open(const std::string& name) = 0;

  // A crash may undo these until `sync`.
  virtual std::unique_ptr<File> create(const std::string& name) = 0;  // Empties a file that exists.
  virtual void rename(const std::string& from, const std::string& to) = 0;
  virtual void remove(const std::string& name) = 0;
  virtual void sync() = 0;
};

enum class Use {
  kRead,   // Changes nothing, and works beside a daemon.
  kOwn,    // Creates the folder if need be. Throws if another process owns it.
  kOwnNew  // The same, but throws unless it is empty.
};

std::unique_ptr<Disk> open_folder(const std::string& path, Use use);

}  // namespace agentgpu::journal
