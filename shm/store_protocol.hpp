// What a connection to the payload store says after kStore: frames of operations, and a reply to each.
//
// A client sends a frame, and waits for its reply. The daemon carries out operations in order until the frame
// has had its share of work, and replies once their writes are on disk. The client sends the rest again.
// So no frame is large or slow, however large a payload is.
#pragma once

#include <cstdint>
#include <string_view>

#include "shm/limits.hpp"

namespace agentgpu::shm {

inline constexpr uint32_t kFrameBytesMax = 1 << 20;
inline constexpr uint32_t kFrameOperationsMax = 1024;
inline constexpr uint32_t kPieceBytes = 256 << 10;  // The most data in one operation or answer.

// All but the last are the requests of agentgpu_store.h.
enum class Operation : uint8_t {
  kPut = 1,
  kAdd,
  kGet,
  kGetAll,
  kForget,
  kExpire,
  kCharge,
  kBeginRun,
  kEndRun,
  kListRuns,
  kSumRuns,
  kForgetIdle,
  kTouch,
  kPiece  // Of the data of the next kPut or kAdd. `number` is the size of all; only the last is not full.
};

constexpr bool is_query(Operation operation) {
  return operation == Operation::kListRuns || operation == Operation::kSumRuns;
}

// Whether an operation may have a key of that size.
constexpr bool allows_key(Operation operation, size_t bytes) {
  if (operation == Operation::kPiece || operation == Operation::kForgetIdle) return bytes == 0;
  return bytes <= limits::kKeyBytes && (bytes > 0 || is_query(operation));
}

namespace operation_flag {
inline constexpr uint8_t kPurge = 1;
inline constexpr uint8_t kFirstPiece = 2;
inline constexpr uint8_t kInPieces = 4;  // Its data has come before it.
inline constexpr uint8_t kIfStored = 8;
}  // namespace operation_flag

struct FrameHead {
  uint32_t bytes;    // That follow.
  uint32_t resumes;  // Not 0 if its first operation is the read that the last reply left unfinished.
  // Operations are numbered through a writer's life. A write whose number was seen is not done again.
  uint64_t first;
};

// The key, the name and the data follow.
struct OperationHead {
  Operation operation;
  uint8_t flags;
  uint8_t key_bytes;
  uint8_t name_bytes;
  uint32_t data_bytes;
  int64_t number;
};

struct ReplyHead {
  uint32_t bytes;  // That follow.
  uint32_t done;   // Operations.
};

// A write that went as asked has no answer, nor has a read that found nothing.
enum class Finding : uint8_t {
  kPayload,
  kExists,
  kOverQuota,
  kSum,
  kRun,
  kRunSum,      // Of a part of the runs. The client adds up those of a group.
  kUnfinished,  // The query goes on in the next frame.
  kPiece,       // More of the last payload's data.
  kStartOver    // The key has changed under a read, whose answers so far are void.
};

// The name and the data follow.
struct AnswerHead {
  uint16_t operation;  // Its place in the frame.
  Finding finding;
  uint8_t name_bytes;
  uint32_t data_bytes;
  int64_t number;
};

static_assert(sizeof(FrameHead) == 16 && sizeof(OperationHead) == 16 && sizeof(AnswerHead) == 16);
static_assert(kFrameOperationsMax <= UINT16_MAX && limits::kKeyBytes <= UINT8_MAX);

// Takes bytes from the front of a message. Once too few were left, it is short for good.
class Unpacker {
 public:
  explicit Unpacker(std::string_view bytes) : rest_(bytes) {}

  std::string_view take(size_t count) {
    is_short_ |= count > rest_.size();
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  template <typename Head>
  Head take() {
    Head head{};
    take(sizeof head).copy(reinterpret_cast<char*>(&head), sizeof head);
    return head;
  }

  [[nodiscard]] bool is_empty() const { return rest_.empty(); }
  [[nodiscard]] bool is_short() const { return is_short_; }

 private:
  std::string_view rest_;
  bool is_short_ = false;
};

}  // namespace agentgpu::shm
