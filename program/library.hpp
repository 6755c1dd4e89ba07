// Every loaded version of every program, linked: names for clients, tables for the scheduler.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "device/tables.hpp"
#include "program/program.hpp"
#include "shm/catalog.hpp"

namespace agentgpu::program {

struct Loaded {
  std::string name;
  uint32_t version = 0;  // From 1, for each name.
  bool is_new = false;   // False if the program equals the newest version of its name.
  uint32_t index = 0;    // In the tables' versions.
};

// What one namespace may have.
struct Quota {
  uint32_t sessions = UINT32_MAX;
  uint32_t clients = limits::kClients;
  uint32_t programs = limits::kVersions;
  uint32_t parts = 1;  // Of the daemon's other limits, it gets one in this many.
};

// A load would pass one of the daemon's limits, or a quota; what() names it.
class LibraryFull : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Library {
 public:
  // Is called when the tables have changed and before any client can tell. If it throws, they change back.
  using Commit = std::function<void()>;

  Library();
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  // The catalog must be zeroed, and must outlive the library. Namespaces are numbered from 0.
  device::Space add_space(shm::Catalog& catalog, const Quota& quota = {}, const Commit& commit = {});
  void set_quota(device::Space space, const Quota& quota);
  [[nodiscard]] const Quota& quota(device::Space space) const { return spaces_.at(space).quota; }

  // Throws `LibraryFull`, or `Unsound` for a program that fails `verify`, and then changes nothing.
  // `text_bytes` is what the program's text counts against the limit on that.
  Loaded load(device::Space space, const Program& program, size_t text_bytes = 0, const Commit& commit = {});

  [[nodiscard]] bool has_queue(device::Space space, device::Queue queue) const;

  [[nodiscard]] const device::Tables& tables() const { return tables_; }

  // By route: where its rules were first seen, as "program/state/event" or "program/open".
  [[nodiscard]] const std::vector<std::string>& route_labels() const { return route_labels_; }

 private:
  // A routine in `tables_.code`.
  struct Placed {
    uint32_t start;
    uint32_t words;
    device::Route route;  // 0 until an input can start there.
  };

  // What tells whether a program has changed, without a second copy of its code.
  struct Outline {
    Program program;  // Without its routines.
    std::vector<uint32_t> routine_starts;

    bool operator==(const Outline&) const = default;
  };

  struct Version {
    Outline outline;
    uint32_t number;
    shm::Name name;
    uint16_t previous;  // Its name's `newest` before.
  };

  // The sizes of what has a limit.
  struct Use {
    size_t versions, states, routes, queues, table_bytes, text_bytes;
  };

  struct Namespace {
    shm::Catalog* catalog;
    Quota quota;
    Use use = {};
    std::unordered_map<std::string, shm::Name> names = {};
    uint32_t published_names = 0;
  };

  // Everything only grows, so its sizes are enough to go back to.
  struct Mark {
    size_t code, routes, dispatch, states, events, vars, versions, queues;
    Use use;
    uint32_t step_work;
  };

  [[nodiscard]] Mark mark() const;
  void roll_back(const Mark& mark);
  [[nodiscard]] Use total_use() const;
  void charge(const Use& before, size_t text_bytes);

  Loaded link(const Program& program);
  shm::Name intern(const std::string& name);
  device::NameEntry& entry_of(shm::Name name);
  device::Queue queue_of(const std::string& name);
  Placed& place(const Routine& routine);
  void add_route(Placed& routine, std::string label);
  void link_events(const Program& program);
  void link_states(const Program& program, const std::vector<Placed*>& routines);
  void publish(const Version& version);
  void publish_names();

  device::Tables tables_;
  std::vector<Namespace> spaces_;
  device::Space space_ = 0;          // The one that is being changed.
  std::vector<size_t> queue_names_;  // By queue - 1: its place in `tables_.names`.
  std::vector<std::string> route_labels_;
  std::unordered_multimap<uint64_t, Placed> routines_;  // By the hash of their words.
  std::vector<Version> versions_;
};

}  // namespace agentgpu::program
