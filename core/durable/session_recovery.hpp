// Restores a journal's sessions, newest record first. Only the newest record of a key counts, so each session
// is unpacked once, and an older record is mostly skipped after a test of one bit.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/durable/definitions.hpp"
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
  // `erasures` is how many the journal has in all.
  SessionRecovery(const Definitions& definitions, device::Restorers& restorers, BadRecordPolicy& bad_records,
                  uint64_t erasures);

  // Blocks come from the last to the first.
  void apply(std::string_view body);
  // Call it where the earlier blocks may be another daemon's, whose places mean other sessions.
  void forget_places() { settled_ = {}; }

  [[nodiscard]] const ImageSizes& image_sizes() const { return image_sizes_; }

 private:
  // A session's or an erasure's record, with its key read.
  struct Entry {
    Decoder record;
    shm::Key key;
    std::string_view key_text;
    device::Restorer* restorer;
    uint64_t hash;
    uint32_t place;
    uint32_t clock;
    device::Space space;
  };
  struct Tombstone {
    shm::Key key;
    device::Space space;
    bool is_set;
  };

  void list_entries(std::string_view body);
  void prefetch(std::span<const Entry> strip) const;
  void apply(Entry& entry);
  device::Ref restore(Entry& entry);
  Tombstone& tombstone_for(const Entry& entry);

  const Definitions& definitions_;
  device::Restorers& restorers_;
  BadRecordPolicy& bad_records_;
  std::vector<Entry> entries_;  // Of the current block.
  std::vector<Clock> clocks_;   // Of the current block.
  PlaceSet settled_;
  uint64_t tombstone_mask_;
  std::vector<Tombstone> tombstones_;  // A hash table of the keys that were erased.
  ImageSizes image_sizes_;
};

}  // namespace agentgpu::core
