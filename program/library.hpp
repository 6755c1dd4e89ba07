// Every loaded version of every program, linked: names for clients, tables for the scheduler.
#pragma once

#include <cstdint>
#include <optional>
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
};

// A load would pass one of the daemon's limits; what() names it.
class LibraryFull : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Library {
 public:
  // The catalog must be zeroed, and must outlive the library.
  explicit Library(shm::Catalog& catalog);
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  // Throws `LibraryFull`, or `Unsound` for a program that fails `verify`, and then changes nothing.
  Loaded load(const Program& program);

  // Takes back the version that the last `load` made, if it made one: for when the engine cannot take
  // the new tables. No session may have seen it. Its names stay, since clients may have read them.
  void undo_load();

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
    uint16_t previous;  // What `tables_.newest` held for its name before.
  };

  // Everything only grows, so its sizes are enough to go back to.
  struct Mark {
    size_t code, routes, dispatch, states, events, vars, versions;
  };

  [[nodiscard]] Mark mark() const;
  void roll_back(const Mark& mark);

  Loaded link(const Program& program);
  shm::Name intern(const std::string& name);
  Placed& place(const Routine& routine);
  void add_route(Placed& routine, std::string label);
  void link_events(const Program& program);
  void link_states(const Program& program, const std::vector<Placed*>& routines);
  void publish(const Version& version);
  void publish_names();

  shm::Catalog& catalog_;
  device::Tables tables_;
  std::vector<std::string> route_labels_;
  std::unordered_map<std::string, shm::Name> names_;
  uint32_t published_names_ = 0;
  std::unordered_multimap<uint64_t, Placed> routines_;  // By the hash of their words.
  std::vector<Version> versions_;
  std::optional<Mark> before_last_load_;
};

}  // namespace agentgpu::program
