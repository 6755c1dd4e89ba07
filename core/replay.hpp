// From a journal's blocks back to a registry and an engine. It runs no rules: the last image of each
// session wins.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>

#include "core/fields.hpp"
#include "core/registry.hpp"
#include "device/restorer.hpp"
#include "journal/reader.hpp"

namespace agentgpu::core {

// Of the records that hold a whole session with its key, which is what a sweep writes.
struct ImageSizes {
  uint64_t bytes = 0;
  uint64_t count = 0;

  void add(uint64_t image_bytes) {
    bytes += image_bytes;
    ++count;
  }
  [[nodiscard]] uint64_t mean() const { return count == 0 ? 0 : bytes / count + 1; }
};

struct Recovered {
  int64_t now_ns = 0;
  uint64_t last_run = 0;
  uint32_t sessions = 0;
  uint32_t leases = 0;
  bool is_newest_file_whole = false;
  uint64_t registry_bytes = 0;
  ImageSizes image_sizes = {};
};

class Replay {
 public:
  // A salvage drops clients, and records that make no sense; otherwise the second is journal::Damage.
  enum class Mode { kStrict, kSalvage };

  // Both are empty, and the engine is on the host.
  Replay(Registry& registry, device::Engine& engine, Mode mode);

  void apply(const journal::Block& block);
  // For a salvage, before `apply`: takes in namespaces and programs from wherever a copy is left.
  void gather_definitions(std::span<const journal::Block> blocks);

  // The sessions' clock goes on by the time from the last block to `wall_ns`, and is then at `host_ns`.
  Recovered finish(int64_t wall_ns, int64_t host_ns);

  [[nodiscard]] int64_t last_wall_ns() const { return wall_ns_; }
  [[nodiscard]] uint64_t dropped_records() const { return dropped_records_; }

 private:
  // A record on its way through the look-ahead.
  struct Pending {
    Fields fields;
    shm::Key key;
    uint8_t stored_space;
    uint64_t hash;
  };

  // What a state's number in the journal stands for.
  struct KnownState {
    uint32_t number = shm::kNoState;
    uint16_t words_max = 0;
    uint8_t pool = 0;
    uint8_t stored_space = 0;
  };

  struct Rings {
    Fields slots;
    uint32_t count;
    uint32_t tail;
  };
  struct KnownClient {
    Client client;
    std::deque<Rings> unread;  // Unpacked only if they are still unread at the end.
  };

  template <typename Action>
  void tolerate(Action action);
  Pending look_ahead(std::string_view& body) const;
  void apply(Pending& record);
  [[nodiscard]] device::Space space_of(int64_t stored) const;
  void update_tables();

  void apply_clock(Fields& fields);
  void apply_session(Pending& record);
  [[nodiscard]] device::Session session_of(const Pending& record,
                                           const std::array<int64_t, record::kSessionFields>& fields,
                                           const KnownState& known) const;
  void apply_lease(Pending& record);
  void apply_space(Fields& fields);
  void apply_program(Fields& fields);
  void apply_client(Fields& fields);
  void apply_rings(Fields& fields);
  void finish_client(KnownClient& known);

  Registry& registry_;
  device::Engine& engine_;
  device::Restorer restorer_;
  Mode mode_;

  std::array<std::optional<device::Space>, limits::kSpaces> spaces_;
  std::vector<KnownState> states_;
  bool has_new_tables_ = false;
  std::map<uint32_t, KnownClient> clients_;  // By port.

  Recovered found_;
  int64_t wall_ns_ = 0;
  int64_t latest_ns_ = 0;
  std::optional<journal::Block> first_block_;
  journal::Block block_{};
  bool has_whole_file_ = false;
  uint64_t dropped_records_ = 0;
};

}  // namespace agentgpu::core
