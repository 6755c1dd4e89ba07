// Restores a journal's sessions from their whole records, newest first. Only the newest of a key counts, so
// each session is unpacked once, and an older record is mostly skipped after a test of one bit.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "core/durable/definitions.hpp"
#include "core/durable/erased_keys.hpp"
#include "device/host/restorer.hpp"

namespace agentgpu::core {

// The sizes of the records that hold a session with its key's text. A sweep writes these, so they give the
// size of the live state.
struct ImageSizes {
  uint64_t bytes = 0;
  uint64_t count = 0;

  void add(uint64_t image_bytes) {
    bytes += image_bytes;
    ++count;
  }
  [[nodiscard]] uint64_t mean() const { return count == 0 ? 0 : bytes / count + 1; }
};

// Orders the records of a journal.
using Position = uint64_t;
inline Position position_of(const Decoder& record, std::string_view body, size_t block) {
  return block << 32 | static_cast<uint32_t>(record.rest().data() - body.data());
}

struct RestoredSession {
  Position position;  // Of the record that it came from.
  uint64_t run;
  device::Ref ref;
  uint16_t shard;
};

// A set of places in the session table of the daemon that wrote the records. Of two records with the same
// place the older is obsolete: it is of the same session, or of one that has been erased.
class PlaceSet {
 public:
  [[nodiscard]] bool contains(uint32_t place) const {
    const std::vector<uint64_t>& bits = pools_[place >> device::kPlaceBits];
    return word_of(place) < bits.size() && (bits[word_of(place)] >> place % 64 & 1) != 0;
  }
  void insert(uint32_t place) {
    std::vector<uint64_t>& bits = pools_[place >> device::kPlaceBits];
    if (word_of(place) >= bits.size()) bits.resize(word_of(place) + 1);
    bits[word_of(place)] |= uint64_t{1} << place % 64;
  }

 private:
  static constexpr uint32_t word_of(uint32_t place) { return place % limits::kSessions / 64; }

  std::array<std::vector<uint64_t>, 1 << (32 - device::kPlaceBits)> pools_;
};

class SessionRecovery {
 public:
  // `sessions` and `erasures` are how many such records the journal has in all.
  SessionRecovery(const Definitions& definitions, device::Restorers& restorers, BadRecordPolicy& bad_records,
                  uint64_t sessions, uint64_t erasures);

  // Blocks come from the last to the first.
  void apply(std::string_view body, size_t block);
  // Call it where the earlier blocks may be another daemon's, whose places mean other sessions.
  void forget_places() { settled_ = {}; }

  [[nodiscard]] const ImageSizes& image_sizes() const { return image_sizes_; }
  // Newest record first.
  [[nodiscard]] std::span<const RestoredSession> restored() const { return restored_; }

 private:
  // A session's or an erasure's record, with its key read.
  struct Entry {
    Decoder record;
    shm::Key key;
    std::string_view key_text;
    device::Restorer* restorer;
    uint64_t hash;
    Position position;
    uint32_t place;
    uint32_t clock;
    device::Space space;
  };

  void list_entries(std::string_view body, size_t block);
  void prefetch(std::span<const Entry> strip) const;
  void apply(Entry& entry);
  device::Ref restore(Entry& entry);

  const Definitions& definitions_;
  device::Restorers& restorers_;
  BadRecordPolicy& bad_records_;
  std::vector<Entry> entries_;  // Of the current block.
  std::vector<Clock> clocks_;   // Of the current block.
  PlaceSet settled_;
  ErasedKeys erased_;
  ImageSizes image_sizes_;
  std::vector<RestoredSession> restored_;
};

}  // namespace agentgpu::core
