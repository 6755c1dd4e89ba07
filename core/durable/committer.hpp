// Group commit: writes the shards' change logs to the journal, and delivers their decisions once they are on
// disk. It runs on the engine's thread, between rounds. One block is in flight while the next fills, so a
// slower disk makes larger groups.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "core/durable/encoder.hpp"
#include "core/durable/recovery.hpp"
#include "core/options.hpp"
#include "journal/writer.hpp"
#include "shm/status.hpp"

namespace agentgpu::core {

class Committer {
 public:
  // Continues the journal that `reader` has read. If there was none, it starts one with the whole current
  // state.
  Committer(journal::Disk& disk, const journal::Reader& reader, const Recovered& recovered,
            Registry& registry, std::span<device::ChangeLog> logs, const Options& options);

  // Does what can be done without waiting long. Returns whether any client got decisions.
  bool advance();
  // Returns when all that the engine has logged is on disk and delivered. The engine must not be running.
  void flush();

  // These record a change to the registry, and the engine must not be running. Those without an argument are
  // for its newest entry. A program, an unloading or a client is on disk on return.
  void note_space();
  void note_program();
  void note_unloading();
  void note_freeing(const program::Version& version);
  void note_client(const Client& client);
  void note_departure(const Client& client);

  [[nodiscard]] bool is_committing() const { return is_in_flight_; }
  [[nodiscard]] bool is_compacting() const { return is_sweeping_; }
  [[nodiscard]] const std::vector<journal::SyncedFile>& files() const { return writer_.files(); }
  [[nodiscard]] shm::StatusPage::Journal figures() const;
  [[nodiscard]] const shm::Histogram& commit_time() const { return commit_time_; }

 private:
  struct Batch {
    Encoder records;
    std::vector<std::pair<Rings*, device::RingPositions>> progress = {};
    int64_t first_round_ns = 0;  // On the sessions' clock.
    int64_t begun_ns = 0;        // On the host's clock, or 0 without a round.
    uint32_t updates = 0;        // Of sessions and leases, without the sweep's.
    bool ends_sweep = false;
  };

  // The host's side of a shard's log.
  struct ShardLog {
    device::ChangeLog* log;
    uint32_t shard;
    uint32_t live_sessions;
    uint32_t live_leases;
    uint32_t drained = 0;
    uint32_t swept = 0;
    bool is_sweeping = false;
  };

  void note_clock(Encoder& records) const;
  void note_evictions(std::span<const device::Erasure> erasures);
  bool drain();
  bool drain(ShardLog& shard_log);
  void encode(ShardLog& shard_log, const device::ChangeLogPage& page);
  void encode_steps(const device::ChangeLogPage& page);
  void encode_images(const device::ChangeLogPage& page);
  [[nodiscard]] bool is_group_full() const;
  std::span<char> take_block();
  void start_commit();
  bool finish_commit(int64_t wait_ns);
  void deliver();
  void commit_all();
  Encoder& records_with_room();

  void mark(Encoder& records);
  [[nodiscard]] bool needs_new_file() const;
  void begin_file(bool is_whole);
  void begin_sweep();
  void request_images(uint32_t more_images);

  Registry& registry_;
  std::vector<ShardLog> shard_logs_;
  const Options& options_;
  journal::Pairing* pairing_;  // Null without a store. Before the writer, which changes the disk.
  uint64_t marked_commits_ = 0;
  uint64_t sweep_purges_ = 0;  // `purges_wanted` when the newest file began.

  Batch filling_{Encoder(registry_)};
  Batch in_flight_{Encoder(registry_)};
  bool is_in_flight_ = false;
  journal::Writer writer_;  // Declared after the batches: its destructor waits for the one in flight.
  int64_t now_ns_;          // These two are the highest that any shard has logged.
  uint64_t last_run_;
  int64_t clock_offset_ns_;  // From the host's clock to the sessions'.
  uint64_t commits_ = 0;
  int64_t taken_ns_ = 0;  // When the block in flight was started.
  shm::Histogram commit_time_{};

  bool is_sweeping_ = false;
  uint32_t sweeps_ = 0;
  uint64_t compactions_ = 0;
  uint64_t registry_bytes_ = 0;  // What the last sweep wrote before its sessions.
  ImageSizes image_sizes_;
};

}  // namespace agentgpu::core
