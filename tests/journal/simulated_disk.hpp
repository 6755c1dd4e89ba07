// A folder in memory, with the page cache apart from what is on disk, that fails where a seed says.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "journal/disk.hpp"
#include "tests/oracle/rng.hpp"

namespace agentgpu::test {

// The process is gone. Not a std::exception, so that nothing under test takes it for an error.
struct Crash {};

enum class Fault : uint8_t { kKill, kPowerLoss, kNoSpace, kIoError };

class SimulatedDisk final : public journal::Disk {
 public:
  using Files = std::map<std::string, std::string>;

  explicit SimulatedDisk(uint64_t seed, const Files& files = {});

  // After so many more steps; a commit has several. A full disk waits for a write that needs room.
  void arm(Fault fault, uint64_t steps) { armed_ = {fault, steps}; }
  void disarm() { armed_.reset(); }
  // Once one has struck, every call throws until `restart`.
  [[nodiscard]] std::optional<Fault> struck() const { return struck_; }
  // Called as a fault strikes, before it is thrown.
  void on_fault(std::function<void()> observer) { observer_ = std::move(observer); }

  // Ends the process between calls.
  void halt(Fault fault) { struck_ = struck_.value_or(fault); }
  // For the next process, once the last one's files are closed.
  void restart();

  // As the cache has them.
  [[nodiscard]] Files files() const;
  [[nodiscard]] uint64_t bytes() const;
  uint64_t take_renames() { return std::exchange(renames_, 0); }

  [[nodiscard]] std::string path() const override { return "disk"; }
  [[nodiscard]] std::string_view io_name() const override { return "simulated"; }
  uint64_t random() override { return rng_.bits(); }
  std::vector<std::string> list() override;
  Contents read(const std::string& name) override;
  std::unique_ptr<journal::File> open(const std::string& name) override;
  std::unique_ptr<journal::File> create(const std::string& name) override;
  void rename(const std::string& from, const std::string& to) override;
  void remove(const std::string& name) override;
  void sync() override;

 private:
  class OpenFile;

  struct Inode {
    std::string cached;
    std::string durable;
    std::set<uint64_t> dirty_sectors = {};
    std::optional<uint64_t> cut_to = {};  // By a truncation that is not on disk.
  };
  using Folder = std::map<std::string, std::shared_ptr<Inode>>;  // In a change, null removes the name.

  struct Armed {
    Fault fault;
    uint64_t steps;
  };

  bool is_fault_due(bool needs_room = false);
  [[noreturn]] void strike();
  [[noreturn]] void throw_struck() const;
  void step();

  void write(Inode& inode, uint64_t offset, std::string_view bytes);
  static void truncate(Inode& inode, uint64_t bytes);
  void sync(Inode& inode);
  static void flush(Inode& inode);
  void flush_in_part(Inode& inode);
  void change_folder(const Folder& change);
  static void apply(const Folder& change, Folder& folder);
  std::shared_ptr<Inode> find(const std::string& name);

  oracle::Rng rng_;
  Folder cached_;
  Folder durable_;
  std::vector<Folder> unsynced_changes_;
  std::optional<Armed> armed_;
  std::optional<Fault> struck_;
  std::function<void()> observer_;
  uint64_t renames_ = 0;
};

}  // namespace agentgpu::test
