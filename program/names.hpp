// The names and queues of every namespace. Clients hold their numbers, so only a restart frees one, and a
// client that returns then checks the names that it has been given.
#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "device/rules/tables.hpp"
#include "shm/catalog.hpp"

namespace agentgpu::program {

// A load would pass one of the daemon's limits, or a quota; what() names it.
class LibraryFull : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

void check_room(size_t needed, size_t limit, std::string_view what);

// All that a journal must keep of a name.
struct NameRecord {
  device::Space space = 0;
  shm::Name number = 0;
  std::string text = {};  // Empty if the number is free.
  device::Queue queue = 0;
  uint32_t unloaded = 0;  // The last version of the program of this name that was unloaded.
};

class Names {
 public:
  explicit Names(device::Tables& tables) : tables_(tables) {}

  void add_space(shm::Catalog& catalog);
  void drop_last_space();

  // What these change is a draft, which clients can't see.
  shm::Name intern(device::Space space, const std::string& text);
  device::Queue intern_queue(device::Space space, const std::string& text);  // 0 for an empty one.
  void set_unloaded(device::Space space, shm::Name name, uint32_t number);

  [[nodiscard]] std::vector<NameRecord> draft() const;
  void discard_draft();
  void publish_draft();

  // For recovery: first `restore` each record in order, then `intern` all that is in use, and then finish.
  // False for a record that is malformed.
  [[nodiscard]] bool restore(const NameRecord& record);
  void end_restoring();
  // Frees the unused queues, and the unused names of each namespace that has taken over half of its numbers.
  // Returns the records that it has changed.
  std::vector<NameRecord> free_unused();

  [[nodiscard]] std::optional<shm::Name> find(device::Space space, const std::string& text) const;
  [[nodiscard]] size_t count(device::Space space) const { return spaces_.at(space).numbers.size(); }
  // By number.
  [[nodiscard]] const std::vector<NameRecord>& of(device::Space space) const {
    return spaces_.at(space).records;
  }
  // Null if there is no such queue.
  [[nodiscard]] const NameRecord* queue(device::Queue number) const;
  [[nodiscard]] size_t queue_count(device::Space space) const;

 private:
  struct Namespace {
    shm::Catalog* catalog;
    std::vector<NameRecord> records = {{}};
    std::unordered_map<std::string, shm::Name> numbers = {{"", 0}};
    std::vector<shm::Name> free = {};   // The lowest is last.
    std::vector<shm::Name> added = {};  // By the draft.
    std::bitset<limits::kNames> is_interned = {};
  };
  struct Place {
    device::Space space;
    shm::Name name;  // 0 if the queue's number is free.
    bool is_interned;
  };

  NameRecord& change(device::Space space, shm::Name name);
  void erase(NameRecord& record);
  static void publish(Namespace& space, shm::Name name);
  void set_queue(NameRecord& record, device::Queue queue);

  device::Tables& tables_;
  std::vector<Namespace> spaces_;
  std::vector<Place> queues_;     // By queue - 1.
  std::vector<NameRecord> undo_;  // What the draft has changed, as it was before each change.
};

}  // namespace agentgpu::program
