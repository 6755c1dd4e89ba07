// What the files say of model calls, before each call is counted once.
#pragma once

#include <cstdint>
#include <deque>

namespace agentgpu::ctl::trace {

// How much a record tells of the call's route. Of two records of one call, the later in this list wins.
enum class Evidence : uint8_t { kNone, kText, kUnnamedTool, kTools, kFailure };

enum class Role : uint8_t {
  kModelCall,
  kOwnWork,  // A tool or an agent: a model call inside it is not the one outside it.
  kOther,
};

enum class Origin : uint8_t {
  kTimed,    // A span, log entry or message. Its time is a date.
  kLog,      // Only the output of the span `parent`.
  kRow,      // Of a CSV. `id` is its line, `file` its file, and its time stands as it is.
  kDropped,  // Counted in another.
};

// There are millions, so no bit is spare.
struct Observation {
  static constexpr uint32_t kUnknown = UINT32_MAX;
  static constexpr int kOutcomeBits = 27;

  [[nodiscard]] int64_t start_ns() const { return end_ns - int64_t{duration_us} * 1000; }

  uint64_t id;      // 0 if it has none.
  uint64_t parent;  // Likewise.
  int64_t end_ns;
  uint32_t duration_us;
  uint32_t session;
  union {
    uint32_t response;  // A hash of the provider's id for it, or 0.
    uint32_t file;
  };
  uint32_t input_tokens;
  uint32_t output_tokens;
  uint32_t outcome : kOutcomeBits;  // The number of its route and count of tool calls.
  Evidence evidence : 3;
  Origin origin : 2;
};
static_assert(sizeof(Observation) == 48);

// A span that is no model call, and may lie between two that are the same call.
struct Link {
  uint32_t session;
  uint64_t id;
  uint64_t parent;
};

// A deque grows without a second copy of itself.
template <typename Item>
struct Slice {
  using Iterator = decltype(std::deque<Item>().begin());

  [[nodiscard]] Iterator begin() const { return first; }
  [[nodiscard]] Iterator end() const { return last; }
  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(last - first); }
  Item& operator[](uint32_t index) const { return first[index]; }

  Iterator first;
  Iterator last;
};

}  // namespace agentgpu::ctl::trace
