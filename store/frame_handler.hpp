// Carries out the frames of one connection to the store, within its namespace and its quota.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "shm/store_protocol.hpp"
#include "store/run_query.hpp"
#include "store/store.hpp"

namespace agentgpu::store {

// The library would not have sent that frame.
class BadFrame : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Writer {
  std::string space;
  int64_t quota_bytes = INT64_MAX;
  uint64_t client_id = 0;
  uint64_t id = 0;

  bool operator==(const Writer&) const = default;
};

class FrameHandler {
 public:
  // Resumes the stored state of the writer with that id and client, if there is one. A writer has one handler
  // at a time.
  FrameHandler(Store& store, const Writer& writer);

  // Takes a frame with its head. Returns the reply, which must not be sent before the store has committed.
  // Throws `BadFrame`, and then has done nothing.
  std::string carry_out(std::string_view frame, int64_t now_ms);

  // Its writer will not come back.
  void end();
  // The same for the stored writers of the clients that have left. None of them may have a handler.
  static void end_stored(Store& store, const std::function<bool(uint64_t client_id)>& has_left);

 private:
  struct Operation {
    shm::OperationHead head;
    std::string_view key;
    std::string_view name;
    std::string_view data;
  };
  // A write's answer. It is kept until the client has heard, for when it asks again.
  struct Outcome {
    uint64_t operation;
    uint64_t finding;
    int64_t sum;
  };
  // A row that the read under way has yet to send.
  struct Unread {
    Id id;
    bool is_piece;
  };

  static std::vector<Operation> parse(std::string_view operations);
  static void check(const Operation& operation);

  bool read(const Operation& operation, bool resumes);
  void begin_read(const Operation& operation);
  void read_next(const std::vector<Id>& rows, bool are_pieces);
  bool query(const Operation& operation, bool resumes);
  bool forget(const Operation& operation, int64_t now_ms);
  bool write_once(const Operation& operation, uint64_t number, int64_t now_ms);
  std::optional<shm::Finding> write(const Operation& operation, int64_t now_ms);
  std::optional<shm::Finding> begin_run(const Operation& operation, int64_t at_ms);
  void end_run(const Operation& operation, int64_t at_ms);
  std::optional<shm::Finding> store_payload(const Operation& operation);
  shm::Finding charge(const Operation& operation);
  void store_piece(const Operation& operation);
  void drop_pieces();
  void save();

  [[nodiscard]] bool make_room(int64_t bytes);
  [[nodiscard]] bool is_frame_full() const;
  bool is_stored(std::string_view key, std::string_view name);
  Id key_of(std::string_view text);
  void answer(shm::Finding finding, const Store::Payload& payload = {}, int64_t number = 0);

  Store& store_;
  Writer writer_;
  Id space_;

  // These four outlast the daemon.
  uint64_t next_ = 0;  // The number after the last write's.
  std::vector<Outcome> outcomes_;
  Id pieces_ = 0;
  int64_t piece_bytes_ = 0;

  std::vector<Unread> unread_;  // Last first.
  std::optional<RunQuery> query_;
  std::string reply_;
  uint32_t done_ = 0;
  int64_t work_before_ = 0;
};

}  // namespace agentgpu::store
