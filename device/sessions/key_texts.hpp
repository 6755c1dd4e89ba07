// The text of sessions' keys. No step reads it; it is for listings, workers and the journal.
#pragma once

#include "device/sessions/free_slots.hpp"

namespace agentgpu::device {

template <typename Team>
class KeyTexts {
 public:
  AGENTGPU_LANE explicit KeyTexts(const Shard& shard) : shard_(shard) {}

  // Calls `four_at(i)` for the bytes from 0, from 4, and so on.
  template <typename FourAt>
  AGENTGPU_LANE void store(KeyPiece& first, uint32_t bytes, FourAt four_at) const {
    uint32_t done = 0;
    for (KeyPiece* piece = &first;; piece = &at(piece->next)) {
      const uint32_t own = arithmetic::min(bytes - done, uint32_t{KeyPiece::kBytes});
      for (uint32_t i = 0; i < own; i += 4) piece->text[i / 4] = four_at(done + i);
      done += own;
      piece->next = done < bytes ? FreeSlots<Team>(shard_, kKeyPool).take() + 1 : KeyPiece::kLast + own;
      if (done == bytes) return;
    }
  }

  // Calls `put(i, byte)` in order. Returns how many bytes there are.
  template <typename Put>
  [[nodiscard]] AGENTGPU_LANE uint32_t read(const KeyPiece& first, Put put) const {
    uint32_t bytes = 0;
    for (const KeyPiece* piece = &first; piece != nullptr; piece = after(*piece)) {
      const uint32_t own = piece->size();
      for (uint32_t i = 0; i < own; ++i) put(bytes + i, piece->byte(i));
      bytes += own;
    }
    return bytes;
  }

  [[nodiscard]] AGENTGPU_LANE uint32_t bytes(const KeyPiece& first) const {
    return read(first, [](uint32_t, char) {});
  }

  [[nodiscard]] AGENTGPU_LANE bool starts_with(const KeyPiece& first, const char* prefix,
                                               uint32_t prefix_bytes) const {
    uint32_t done = 0;
    for (const KeyPiece* piece = &first; done < prefix_bytes; piece = after(*piece)) {
      if (piece == nullptr) return false;
      for (uint32_t i = 0; i < piece->size() && done < prefix_bytes; ++i) {
        if (piece->byte(i) != prefix[done++]) return false;
      }
    }
    return true;
  }

  AGENTGPU_LANE void erase(const KeyPiece& first) const {
    for (const KeyPiece* piece = &first; piece->has_next(); piece = after(*piece))
      FreeSlots<Team>(shard_, kKeyPool).give_back(piece->next - 1);
  }

 private:
  [[nodiscard]] AGENTGPU_LANE const KeyPiece* after(const KeyPiece& piece) const {
    return piece.has_next() ? &at(piece.next) : nullptr;
  }

  [[nodiscard]] AGENTGPU_LANE KeyPiece& at(uint32_t number) const {
    return reinterpret_cast<KeyPiece*>(shard_.pools[kKeyPool].records)[number - 1];
  }

  const Shard& shard_;
};

}  // namespace agentgpu::device
