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

inline void require(bool holds, const char* otherwise) {
  if (!holds) [[unlikely]]
    throw BadRecord(otherwise);
}

template <typename T>
T narrow(int64_t number, int64_t most = std::numeric_limits<T>::max()) {
  require(number >= 0 && number <= most, "a number is out of range");
  return static_cast<T>(number);
}

// One record, read from front to back.
class Decoder {
 public:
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

  // At most `kSessionWordsMax`.
  void read(std::span<int64_t> numbers) {
    const bool can_overshoot = static_cast<size_t>(readable_end_ - at_) >= packing_room(numbers.size());
    const size_t bytes = can_overshoot ? unpack(at_, numbers) - at_ : read_near_end(numbers);
    require(bytes <= rest().size(), "a record is cut short");
    at_ += bytes;
  }

  [[nodiscard]] std::string_view rest() const { return {at_, end_}; }

 private:
  [[nodiscard, gnu::noinline]] size_t read_near_end(std::span<int64_t> numbers) const {
    std::array<char, packing_room(device::kSessionWordsMax)> padded{};
    rest().copy(padded.data(), padded.size());
    return unpack(padded.data(), numbers) - padded.data();
  }

  record::Kind kind_{};
  const char* at_ = nullptr;
  const char* end_ = nullptr;
  const char* readable_end_ = nullptr;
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
        // A record's position depends on the one before, and the hardware prefetcher stops at a page's end.
        for (const size_t ahead : {1024, 1088})
          __builtin_prefetch(body.data() + std::min(ahead, body.size()));
        Decoder record(body);
        attempt([&] { action(record); });
      }
    });
  }

  [[nodiscard]] uint64_t dropped() const { return dropped_; }

 private:
  bool drops_;
  uint64_t dropped_ = 0;
};

}  // namespace agentgpu::core
