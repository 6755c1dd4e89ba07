// The service without its socket and threads: namespaces, programs, clients, the engine and its journal.
// One thread uses it at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/options.hpp"
#include "core/registry.hpp"
#include "core/version_collector.hpp"
#include "device/host/engine.hpp"
#include "journal/disk.hpp"
#include "journal/reader.hpp"
#include "journal/writer.hpp"

namespace agentgpu::core {

using device::Space;
class Committer;

class Runtime {
 public:
  // Without a disk it keeps nothing. With one it recovers from the journal there, whose clients are all
  // *away* until they attach again. Throws journal::Damage, and then has changed nothing.
  //
  // After a journal::DiskError from any call, or any exception from `run`, the runtime must be replaced.
  Runtime(std::unique_ptr<device::Backend> backend, Options options, journal::Disk* disk = nullptr);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  // Finds or makes a namespace.
  Space space(const std::string& name);
  [[nodiscard]] std::optional<Space> find_space(const std::string& name) const;
  [[nodiscard]] const std::vector<Namespace>& spaces() const { return registry_.spaces; }
  [[nodiscard]] const shm::Catalog& catalog(Space space) const { return *registry_.spaces[space].catalog; }
  [[nodiscard]] int catalog_fd(Space space) const { return registry_.spaces[space].catalog_memfd.get(); }

  // `text` is what `program` was compiled from. Throws program::LibraryFull past a limit or quota.
  program::Loaded load(Space space, const program::Program& program, std::string_view text);

  // For a current version. Its sessions go on.
  void unload(const program::Version& version);
  // Frees the versions that nothing needs any more. Returns how many.
  size_t free_unused();
  // Whether `free_unused` has anything to do. It may be asked while the engine runs.
  [[nodiscard]] VersionCollector::Outlook unused_outlook() const { return version_collector_.outlook(); }
  [[nodiscard]] std::string_view text_of(const program::Version& version) const {
    return registry_.sources[version.index].text;
  }

  // The segments, one for each shard, are zeroed and must last until `detach`. `id` is not 0, and no other
  // client's. Returns the port. Throws std::length_error past a limit or quota.
  uint32_t attach(Space space, uint64_t id, std::span<shm::Segment> segments);
  // For a client that is away. None if the namespace has no such client.
  std::optional<uint32_t> attach_again(Space space, uint64_t id, std::span<shm::Segment> segments);
  // For good: its sessions lose their owner, and the calls that it holds go back to their queue.
  void detach(uint32_t port);

  struct Away {
    uint64_t id;
    uint32_t port;
  };
  [[nodiscard]] std::vector<Away> away() const;
  // Attached or away. Only the thread that attaches clients may ask while the engine runs.
  [[nodiscard]] bool has_client(Space space, uint64_t id) const;

  // These run the engine, and return with every decision on disk and in its client's ring. They return when
  // to run next, which is at once while a compaction is under way.
  int64_t run(device::RoundObserver& observer);
  int64_t run_at(int64_t virtual_now_ns, device::RoundObserver& observer);

  [[nodiscard]] const std::optional<journal::TornTail>& torn_tail() const { return torn_tail_; }
  [[nodiscard]] uint32_t recovered_sessions() const { return recovered_sessions_; }
  [[nodiscard]] size_t evicted_finals() const { return evicted_finals_; }
  // The journal's clients that had another number of shards, and so can't come back.
  [[nodiscard]] size_t dismissed_clients() const { return dismissed_clients_; }
  [[nodiscard]] shm::StatusPage::Journal journal_figures() const;
  [[nodiscard]] const shm::Histogram* commit_time() const;  // Null without a journal.
  // A copy of the files up to these sizes is the journal as a crash would leave it.
  [[nodiscard]] const std::vector<journal::SyncedFile>& journal_files() const;

  [[nodiscard]] const program::Library& library() const { return registry_.library; }
  [[nodiscard]] std::span<const shm::Counters> counters() const { return engine_.counters(); }
  [[nodiscard]] uint32_t shards() const { return engine_.shards(); }
  [[nodiscard]] device::Engine& engine() { return engine_; }

 private:
  void open_journal(journal::Disk& disk, std::unique_ptr<device::Backend> backend);
  template <typename Launch>
  int64_t run_with_journal(device::RoundObserver& observer, Launch launch);

  Options options_;
  Registry registry_;  // Before the engine, which has its outboxes pinned.
  device::Engine engine_;
  VersionCollector version_collector_{registry_, engine_.counters()};
  std::unique_ptr<Committer> committer_;
  std::optional<journal::TornTail> torn_tail_;
  uint32_t recovered_sessions_ = 0;
  size_t evicted_finals_ = 0;
  size_t dismissed_clients_ = 0;
  uint32_t away_count_ = 0;
};

}  // namespace agentgpu::core
