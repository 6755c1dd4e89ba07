// Every loaded program version, linked into the flat tables that the scheduler reads.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "device/rules/sharing.hpp"
#include "shm/records.hpp"

namespace agentgpu::device {

// The identity of the rules that an input runs first. Route 0 has no rules.
using Route = uint16_t;

// A namespace: its own keys, names, programs and queues.
using Space = uint8_t;
static_assert(limits::kSpaces == 1 << 8 * sizeof(Space));

// A worker queue, numbered over all namespaces. 0 is none.
using Queue = uint16_t;

// A session keeps these words after its header: the vars that rules set; its state's args or report; its
// timeout in ms, if that runs from delivery; and, for a call of more than one copy, a bit for each that is
// answered.
constexpr uint32_t answered_words(uint32_t copies) { return copies > 1 ? (copies + 63) / 64 : 0; }

// The record of a program that has queues ends in these; see `QueuePlace`.
inline constexpr uint32_t kQueueWords = 2;

struct VersionEntry {
  uint32_t first_state;
  uint32_t first_var;
  uint8_t var_count;  // Without the settings.
  uint8_t setting_count;
  uint16_t session_words;  // The most that any of its states needs.
  Route open;              // 0 if the place is free.
  Role role;
  uint8_t need_count;
  std::array<NeedEntry, limits::kNeeds> needs;
  // A hash table of its vars' numbers, searched as its events' is. A free entry has `declared_count()`.
  std::array<uint8_t, 256> var_index;

  [[nodiscard]] constexpr uint32_t declared_count() const { return var_count + setting_count; }
};

// A version's last state is always `faulted`.
struct alignas(32) StateEntry {
  uint32_t first_state;  // The version's, copied here to save a dependent load.
  uint32_t first_event;
  uint32_t first_route;  // In `dispatch`, which has an entry for each event, built-in ones first.
  uint32_t enter;        // In `code`.
  uint32_t stay;
  uint16_t event_mask;
  uint16_t state_count;
  Queue queue;
  uint8_t var_count;
  uint8_t setting_count;
  uint8_t arg_count;
  uint8_t compiled_program;  // The built-in code that runs its version's rules, or 0 to interpret them.
  bool is_final : 1;
  bool has_timeout : 1;
  bool times_delivery : 1;  // Its timeout does not run while the call waits for an owner.
  bool has_report : 1;      // In place of args.
};
static_assert(sizeof(StateEntry) == 32);

// What no common step needs of a state.
struct StateLabel {
  uint16_t version;
  shm::Name program;
  shm::Name name;
};

// A version's declared events form a table of `event_mask + 1` entries, at most half full. A search
// starts at `name & event_mask`, moves up with wrap-around, and ends at an entry whose name is 0.
struct EventEntry {
  shm::Name name;
  uint16_t number;  // Its place in a state's `dispatch` entries.
  uint32_t field_count;
  std::array<shm::Name, limits::kFields> fields;
};

// A version has one for each var and setting, in the order of their declaration.
struct VarEntry {
  shm::Name name;
  uint8_t word;  // Among the session's own, or among its settings.
  bool is_setting;
};

struct NameEntry {
  uint16_t newest;  // The newest version of the program of that name + 1, or 0.
  Queue queue;
};

// In instructions. A namespace whose steps can take more gets that many times fewer of them in a round.
inline constexpr uint32_t kUsualWork = 4096;

struct SpaceEntry {
  uint32_t sessions_max;
  uint32_t parts;      // It may hold one in this many of the leases.
  uint32_t step_work;  // The most instructions that one step of its programs can run.
};

constexpr size_t name_index(Space space, shm::Name name) { return size_t{space} * limits::kNames + name; }

template <template <typename> class Array>
struct BasicTables {
  Array<int64_t> code;
  Array<uint32_t> route_code;       // By route: where its routine starts in `code`; 0 for a free one.
  Array<uint16_t> compiled_routes;  // By route: its number in the built-in code, if a version runs that.
  Array<Route> dispatch;
  Array<StateEntry> states;  // Numbered as in the catalog.
  Array<StateLabel> labels;  // Likewise.
  Array<EventEntry> events;
  Array<VarEntry> vars;
  Array<int64_t> first_values;  // From a version's `first_var`: those of its vars, then of its settings.
  Array<VersionEntry> versions;
  Array<SpaceEntry> spaces;
  Array<NameEntry> names;  // By `name_index`.
  uint32_t queue_count;
};

// The sizes of the tables that every step reads.
struct HotBytes {
  uint32_t code;
  uint32_t route_code;
  uint32_t compiled_routes;
  uint32_t dispatch;
  uint32_t states;
  uint32_t events;
};

template <typename T>
using Vector = std::vector<T>;
template <typename T>
using Pointer = T*;

using Tables = BasicTables<Vector>;
using TablesView = BasicTables<Pointer>;

}  // namespace agentgpu::device
