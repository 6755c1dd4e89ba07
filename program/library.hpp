// Holds the loaded versions of all programs, and enforces each namespace's quota. It keeps the clients'
// catalogs and the scheduler's tables up to date.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "program/linker.hpp"

namespace agentgpu::program {

struct Loaded {
  std::string name;
  uint32_t version = 0;  // From 1, for each name.
  bool is_new = false;   // False if the program equals the current version of its name.
  uint32_t index = 0;    // In the tables' versions.
};

// What one namespace may have.
struct Quota {
  uint32_t sessions = UINT32_MAX;
  uint32_t clients = limits::kClients;
  uint32_t programs = limits::kVersions;
  uint32_t parts = 1;  // Of the daemon's other limits, it gets one in this many.
};

// What a journal has on record of a version.
struct Provenance {
  std::optional<uint32_t> number;
  std::optional<uint32_t> first_state;
};

class Library {
 public:
  // Is called when the tables have changed and before any client can tell. If it throws, they change back.
  using Commit = std::function<void()>;

  Library() = default;
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  // The catalog must be zeroed, and must outlive the library. Namespaces are numbered from 0.
  device::Space add_space(shm::Catalog& catalog, const Quota& quota = {}, const Commit& commit = {});
  void set_quota(device::Space space, const Quota& quota);
  [[nodiscard]] const Quota& quota(device::Space space) const { return spaces_.at(space).quota; }

  void interpret_all() { linker_.interpret_all(); }

  // Throws `LibraryFull`, or `Unsound` for a program that fails `verify`, and then changes nothing.
  // `text_bytes` is what the program's text counts against the limit on that.
  Loaded load(device::Space space, const Program& program, size_t text_bytes = 0, const Commit& commit = {});

  // From a journal: names first, then versions in the order of their loading, and last what is unused goes.
  [[nodiscard]] bool restore(const NameRecord& name) { return names_.restore(name); }
  void end_restoring_names() { names_.end_restoring(); }
  Loaded restore(device::Space space, const Program& program, size_t text_bytes,
                 const Provenance& provenance);
  // `served` are the queues that workers have. Returns the records that the journal is to get.
  std::vector<NameRecord> free_unused_names(std::span<const device::Queue> served);

  // New sessions no longer get it, nor any earlier version.
  void unload(const Version& version, const Commit& commit = {});

  // Takes the indexes of versions that are not current, and that nothing refers to any more.
  void free(std::span<const uint32_t> indexes);

  // In the order of their loading.
  [[nodiscard]] const std::list<Version>& versions() const { return versions_; }
  // Number 0 is the current one. Null if there is none.
  [[nodiscard]] const Version* find(device::Space space, const std::string& name, uint32_t number = 0) const;
  [[nodiscard]] bool is_current(const Version& version) const;

  [[nodiscard]] bool has_queue(device::Space space, device::Queue queue) const;
  [[nodiscard]] const Names& names() const { return names_; }
  [[nodiscard]] const device::Tables& tables() const { return tables_; }
  [[nodiscard]] const std::vector<std::string>& route_labels() const { return linker_.route_labels(); }

 private:
  // The sizes of what has a limit.
  struct Use {
    size_t versions, states, routes, table_bytes, text_bytes;
  };

  struct Namespace {
    shm::Catalog* catalog;
    Quota quota;
    Use use = {};
  };

  Loaded add(Version version, const Provenance& provenance, const Commit& commit);
  [[nodiscard]] uint32_t next_number(const Version& version) const;
  [[nodiscard]] uint32_t room_for(const Version& version, std::optional<uint32_t> first_state) const;
  void link(const Version& version);
  void relink();
  void check_quota(device::Space space) const;
  void publish(const Version& version);
  [[nodiscard]] const NameRecord& name_of(const Version& version) const;

  device::Tables tables_{};
  Names names_{tables_};
  Linker linker_{tables_, names_};
  std::vector<Namespace> spaces_;
  std::list<Version> versions_;
};

}  // namespace agentgpu::program
