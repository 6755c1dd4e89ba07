// The text of sessions' keys. No step reads it; it is for listings, workers and the journal.
#pragma once

#include "device/sessions/free_slots.hpp"

namespace agentgpu::device {

template <typename Team>
class KeyTexts {
 public:
  AGENTGPU_LANE explicit KeyTexts(const Shard& shard) : shard_(shard) {}

  // Calls `four_at(i)` for the bytes from 0, from 4, and so on. Returns the first piece, or 0 for no text.
  template <typename FourAt>
  [[nodiscard]] AGENTGPU_LANE uint32_t store(uint32_t bytes, FourAt four_at) const {
    if (bytes == 0) return 0;
    const FreeSlots<Team> slots(shard_, kKeyPool);
    const uint32_t first = slots.take() + 1;
    for (uint32_t done = 0, number = first; done < bytes; number = at(number).next) {
      KeyPiece& piece = at(number);
      const uint32_t own = bytes - done < KeyPiece::kBytes ? bytes - done : KeyPiece::kBytes;
      for (uint32_t i = 0; i < own; i += 4) piece.text[i / 4] = four_at(done + i);
      done += own;
      piece.next = done < bytes ? slots.take() + 1 : KeyPiece::kLast + own;
    }
    return first;
  }

  // Calls `put(i, byte)` in order. Returns how many bytes there are.
  template <typename Put>
  [[nodiscard]] AGENTGPU_LANE uint32_t read(uint32_t first, Put put) const {
    uint32_t bytes = 0;
    for (uint32_t number = first; is_piece(number); number = at(number).next) {
      const KeyPiece& piece = at(number);
      const uint32_t own = bytes_in(piece);
      for (uint32_t i = 0; i < own; ++i) put(bytes + i, piece.byte(i));
      bytes += own;
    }
    return bytes;
  }

  [[nodiscard]] AGENTGPU_LANE uint32_t bytes(uint32_t first) const {
    return read(first, [](uint32_t, char) {});
  }

  [[nodiscard]] AGENTGPU_LANE bool starts_with(uint32_t first, const char* prefix,
                                               uint32_t prefix_bytes) const {
    for (uint32_t done = 0, number = first; done < prefix_bytes; number = at(number).next) {
      if (!is_piece(number)) return false;
      const KeyPiece& piece = at(number);
      for (uint32_t i = 0; i < bytes_in(piece) && done < prefix_bytes; ++i) {
        if (piece.byte(i) != prefix[done++]) return false;
      }
    }
    return true;
  }

  // A key's pieces are mostly neighbours.
  AGENTGPU_LANE void prefetch(uint32_t first) const {
    if (!is_piece(first)) return;
    Team::prefetch(&at(first - arithmetic::min(first - 1, 2U)));
    Team::prefetch(&at(first) + 2);
  }

  AGENTGPU_LANE void erase(uint32_t first) const {
    for (uint32_t number = first; is_piece(number); number = at(number).next) {
      FreeSlots<Team>(shard_, kKeyPool).give_back(number - 1);
    }
  }

 private:
  static constexpr bool is_piece(uint32_t number) { return number != 0 && number < KeyPiece::kLast; }
  static constexpr uint32_t bytes_in(const KeyPiece& piece) {
    return is_piece(piece.next) ? KeyPiece::kBytes : piece.next - KeyPiece::kLast;
  }

  [[nodiscard]] AGENTGPU_LANE KeyPiece& at(uint32_t number) const {
    return reinterpret_cast<KeyPiece*>(shard_.pools[kKeyPool].records)[number - 1];
  }

  const Shard& shard_;
};

}  // namespace agentgpu::device
