// Lays versions out in the scheduler's tables. Sessions and waiting events hold the numbers of states and
// routes, so those last as long as their version. Everything else may move when the tables are rebuilt.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "device/rules/tables.hpp"
#include "program/names.hpp"
#include "program/native/compiled_programs.hpp"
#include "program/program.hpp"

namespace agentgpu::program {

// A routine's words, which all versions that have them share.
struct Code {
  std::vector<int64_t> words;
  uint32_t start = 0;       // In the tables; 0 if it is not there.
  device::Route route = 0;  // 0 until an input can start there.
};

struct Version {
  // Whether they are the same program.
  [[nodiscard]] bool matches(const Version& other) const {
    return routines == other.routines && outline == other.outline;
  }

  Program outline;  // Without its routines.
  std::vector<std::shared_ptr<Code>> routines;
  uint32_t step_work = 0;                     // An upper bound on the instructions of one step.
  const CompiledProgram* compiled = nullptr;  // Null if its rules are interpreted.

  device::Space space = 0;
  uint32_t number = 0;  // From 1, for each name.
  uint32_t index = 0;   // In the tables' versions.
  uint32_t first_state = 0;
  size_t text_bytes = 0;
};

class Linker {
 public:
  explicit Linker(device::Tables& tables, Names& names);

  // From here on, versions that have compiled routes are interpreted like any other.
  void interpret_all() { interprets_all_ = true; }

  // With the first four members of a version. It changes no table.
  Version prepare(const Program& program);

  // May throw `LibraryFull` half-way; `rebuild` then puts things right.
  void link(const Version& version);

  // Empties the tables of all versions, lets `link_survivors` bring some back, and frees the rest.
  template <typename LinkSurvivors>
  void rebuild(LinkSurvivors link_survivors) {
    clear();
    link_survivors();
    forget_unused();
  }

  [[nodiscard]] size_t route_count() const { return route_count_; }
  [[nodiscard]] size_t table_bytes() const;
  // By route: a line for each program that has its rules, as "program/state/event" or "program/open".
  [[nodiscard]] const std::vector<std::string>& route_labels() const { return route_labels_; }

 private:
  void clear();
  void forget_unused();
  std::shared_ptr<Code> share(const Routine& routine);
  template <typename Place>
  device::Route route_of(Code& code, const std::string& program, Place place);
  void link_compiled(const Version& version);
  void link_vars(const Version& version);
  void link_states(const Version& version);
  void link_events(const Version& version);

  device::Tables& tables_;
  Names& names_;
  std::unordered_multimap<uint64_t, std::weak_ptr<Code>> shared_;  // By the hash of their words.
  std::vector<std::string> route_labels_;
  size_t route_count_ = 0;       // In use.
  size_t first_free_route_ = 1;  // None is before it.
  bool interprets_all_ = false;
};

}  // namespace agentgpu::program
