// A daemon's state folder: the journal's disk, and the clients that may return.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <vector>

#include "core/runtime.hpp"
#include "daemon/storage/client_locks.hpp"
#include "journal/disk.hpp"
#include "shm/descriptor.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::daemon {

class StateFolder {
 public:
  // Throws if another daemon has it, or if going on there would destroy files or hide a loss.
  explicit StateFolder(const std::string& path);

  [[nodiscard]] journal::Disk& disk() const { return *disk_; }
  [[nodiscard]] const std::string& path() const { return path_.native(); }
  // Of the folder that was opened, also if another has since taken its path.
  [[nodiscard]] shm::StoreInfo info() const { return info_; }
  [[nodiscard]] shm::Descriptor open_to_read(const std::string& name) const;

  // Call it after recovery. It removes the lock files of all other clients.
  void expect(const std::vector<core::Runtime::Away>& away);
  void note_return(uint64_t client_id) { away_.erase(client_id); }
  [[nodiscard]] bool has_away() const { return !away_.empty(); }
  // The expected clients that have ended since the last call.
  std::vector<core::Runtime::Away> collect_ended();

  [[nodiscard]] const ClientLocks& locks() const { return locks_; }

 private:
  std::unique_ptr<journal::Disk> disk_;
  std::filesystem::path path_;
  shm::StoreInfo info_;
  ClientLocks locks_;
  std::map<uint64_t, uint32_t> away_;  // From id to port.
};

}  // namespace agentgpu::daemon
