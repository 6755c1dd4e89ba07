// The payload store: payloads by namespace, key and name. One thread uses it at a
// time.
//
// Changes gather in one transaction until `commit`. After any exception the store must be replaced.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "journal/pairing.hpp"
#include "shm/descriptor.hpp"
#include "shm/store_protocol.hpp"
#include "store/sqlite.hpp"

namespace agentgpu::store {

// Of a namespace, a key, a payload, or the owner of a large payload's pieces. None is used twice; 0 is none.
using Id = int64_t;

class Store {
 public:
  // In memory.
  Store();
  // Opens or creates the store that goes with a journal. Throws `Damage` if it is another journal's, and then
  // has changed nothing.
  Store(const std::string& folder, const journal::StorePosition& journal);
  // The same, in pages that outlive it. It can't be held.
  Store(PageFile& pages, const journal::StorePosition& journal);

  [[nodiscard]] journal::Pairing& pairing() { return pairing_; }
  [[nodiscard]] bool is_durable() const { return file_.get() >= 0 || pages_ != nullptr; }
  // Returns once the changes are on disk. Throws journal::DiskError, also if the file has left its folder.
  void commit();

  Id space(const std::string& name);
  [[nodiscard]] int64_t bytes_of(Id space) const { return spaces_.at(space).bytes; }

  Id find_key(Id space, std::string_view key);
  Id make_key(Id space, std::string_view key);
  // Its rows in the table of runs are the caller's business.
  void forget(Id space, Id key);
  void set_expiry(Id key, std::optional<int64_t> expires_ms);
  int64_t sum(Id key);
  void set_sum(Id key, int64_t sum);

  struct Payload {
    std::string_view name;
    std::string_view data;
    Id pieces = 0;  // They follow `data`.
  };
  // False if there is one of that name.
  bool add(Id space, Id owner, const Payload& payload);
  void put(Id space, Id owner, const Payload& payload);
  Id find(Id owner, std::string_view name);
  // In the order of their writing.
  std::vector<Id> list(Id owner);
  // False if it has been replaced or removed.
  bool read(Id payload, const std::function<void(const Payload&)>& take);

  Id new_id() { return ++last_id_; }
  // Removes an owner's payloads: a few now, and any others by `collect_garbage`.
  void discard(Id space, Id owner);

  // Has `expire` forget the keys whose last run ended before that date.
  void forget_idle(Id space, int64_t before_ms);
  [[nodiscard]] bool has_idle_to_forget() const { return !idle_before_ms_.empty(); }

  // Each does a bounded part of its work, and returns whether any is left.
  bool collect_garbage();
  bool expire(int64_t now_ms);
  bool shrink();

  // Counts what has been written or removed, in bytes, so that callers can limit their turns.
  [[nodiscard]] int64_t work() const { return work_; }
  // Whether anything has been removed since `empty_log`.
  [[nodiscard]] bool has_deleted_data() const { return has_deleted_data_; }
  // The forgotten keys that the journal may still hold. The count outlasts a crash.
  [[nodiscard]] uint64_t purges_owed() const { return purges_owed_; }
  void set_purges_owed(uint64_t count);
  // Commits, and moves the log into the file.
  void empty_log();

  // While it is held, the file is the whole store as it was then, and does not change.
  [[nodiscard]] bool is_held() const { return is_held_; }
  void hold();
  void release();
  // Closing a descriptor of the file would drop SQLite's lock, so the store lends its own.
  [[nodiscard]] int file() const { return file_.get(); }

  // For tables that others keep. `writing` begins a transaction if there is none.
  Database& reading() { return database_; }
  Database& writing();
  // Adds to a namespace's bytes, within a transaction.
  void count(Id space, int64_t bytes);
  // Adds the work of reading or writing so many rows.
  void note_rows(int64_t rows);

 private:
  struct Space {
    int64_t bytes = 0;
    int64_t stored_bytes = 0;
  };

  void load();
  void pair_with(const journal::StorePosition& journal);
  bool expire_key(int64_t now_ms);
  bool remove_some(Id space, Id owner);
  void remove_payload(Id space, Id payload);

  shm::Descriptor file_;  // Before the database, so that it is closed last.
  PageFile* pages_ = nullptr;
  Database database_;
  journal::Pairing pairing_;
  uint64_t earlier_start_ = 0;
  std::map<Id, Space> spaces_;
  std::map<Id, int64_t> idle_before_ms_;  // By namespace.
  Id last_id_ = 0;
  int64_t work_ = 0;
  uint64_t purges_owed_ = 0;
  bool is_writing_ = false;
  bool is_held_ = false;
  bool has_garbage_ = true;
  bool has_deleted_data_ = false;
};

}  // namespace agentgpu::store
