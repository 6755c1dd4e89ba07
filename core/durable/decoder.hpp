// Reads the records of a block. It checks every length, so any bytes are safe to read.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <string_view>

#include "core/durable/packing.hpp"
#include "core/durable/records.hpp"

namespace agentgpu::core {

// A record that passed its checksum, but that no daemon can have written.
class BadRecord : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

[[noreturn, gnu::cold, gnu::noinline]] inline void throw_bad_record(const char* cause) {
  throw BadRecord(cause);
}

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw_bad_record(otherwise);
}

template <typename T>
T narrow(int64_t number, int64_t most = std::numeric_limits<T>::max()) {
  require(number >= 0 && number <= most, "a number is out of range");
  return static_cast<T>(number);
}

// One record, read from front to back.
class Decoder {
 public:
  static constexpr size_t kNumbersMax = limits::kFields + device::kSessionWordsMax;  // In one list.

  Decoder() = default;

  // Takes the first record off `block`.
  explicit Decoder(std::string_view& block) : readable_end_(block.end()) {
    uint32_t head = 0;
    require(block.size() >= sizeof head, "a record is cut short");
    std::memcpy(&head, block.data(), sizeof head);
    require(block.size() - sizeof head >= head >> 8, "a record is cut short");
    kind_ = static_cast<record::Kind>(head & 0xFF);
    at_ = block.data() + sizeof head;
    end_ = at_ + (head >> 8);
    block = {end_, readable_end_};
  }

  [[nodiscard]] record::Kind kind() const { return kind_; }

  uint32_t place() {
    uint32_t place = 0;
    require(rest().size() >= sizeof place, "a record is cut short");
    std::memcpy(&place, at_, sizeof place);
    at_ += sizeof place;
    return place;
  }

  // The key, and its namespace's number in the journal.
  std::pair<shm::Key, uint8_t> key() {
    require(rest().size() >= record::kKeyBytes, "a record is cut short");
    shm::Key key{};
    std::memcpy(&key, at_, sizeof key);
    at_ += record::kKeyBytes;
    return {key, at_[-1]};
  }

  // A byte of length, and then that many.
  std::string_view short_text() {
    require(!rest().empty() && rest().size() > static_cast<uint8_t>(*at_), "a record is cut short");
    const std::string_view text(at_ + 1, static_cast<uint8_t>(*at_));
    at_ = text.end();
    return text;
  }

  template <size_t Count>
  std::array<int64_t, Count> numbers() {
    std::array<int64_t, Count> numbers;
    read(numbers);
    return numbers;
  }

  [[gnu::always_inline]] void read(std::span<int64_t> numbers) {
    AGENTGPU_ASSERT(numbers.size() <= kNumbersMax);
    const bool can_overshoot = static_cast<size_t>(readable_end_ - at_) >= packing_room(numbers.size());
    const size_t bytes = can_overshoot ? unpack(at_, numbers) - at_ : read_near_end(numbers);
    require(bytes <= rest().size(), "a record is cut short");
    at_ += bytes;
  }

  // A record's position depends on the one before, and the hardware prefetcher stops at a page's end.
  void prefetch_ahead() const {
    for (const ptrdiff_t ahead : {kAheadBytes, kAheadBytes + 64})
      __builtin_prefetch(at_ + std::min(ahead, readable_end_ - at_));
  }

  // For a reader that has jumped here.
  void prefetch_start() const {
    for (ptrdiff_t at = 0; at < std::min(kAheadBytes, end_ - at_); at += 64) __builtin_prefetch(at_ + at);
  }

  [[nodiscard]] std::string_view rest() const { return {at_, end_}; }

 private:
  static constexpr ptrdiff_t kAheadBytes = 1024;

  [[nodiscard, gnu::noinline]] size_t read_near_end(std::span<int64_t> numbers) const {
    std::array<char, packing_room(kNumbersMax)> padded{};
    rest().copy(padded.data(), padded.size());
    return unpack(padded.data(), numbers) - padded.data();
  }

  record::Kind kind_{};
  const char* at_ = nullptr;
  const char* end_ = nullptr;
  const char* readable_end_ = nullptr;
};

struct Clock {
  int64_t now_ns = 0;
  int64_t wall_ns = 0;
  uint64_t last_run = 0;

  static Clock from(Decoder record) {
    const auto numbers = record.numbers<record::kClockFields>();
    return {narrow<int64_t>(numbers[record::kNowNs], record::kNowNsMax), numbers[record::kWallNs],
            narrow<uint64_t>(numbers[record::kLastRun], INT64_MAX)};
  }
};

// Decides what a `BadRecord` does: a salvage drops that record and goes on, and any other reader stops.
class BadRecordPolicy {
 public:
  explicit BadRecordPolicy(bool drops) : drops_(drops) {}

  template <typename Action>
  void attempt(Action action) {
    try {
      action();
    } catch (const BadRecord&) {
      if (!drops_) throw;
      ++dropped_;
    }
  }

  template <typename Action>
  void each_record(std::string_view body, Action action) {
    attempt([&] {
      while (!body.empty()) {
        Decoder record(body);
        record.prefetch_ahead();
        attempt([&] { action(record); });
      }
    });
  }

  [[nodiscard]] bool drops() const { return drops_; }
  [[nodiscard]] uint64_t dropped() const { return dropped_; }

 private:
  bool drops_;
  uint64_t dropped_ = 0;
};

}  // namespace agentgpu::core
