#include "tests/emulator/checks/store_buffer.hpp"

#include <cstring>

#include "tests/emulator/machine/memory.hpp"

namespace agentgpu::emulator {
namespace {

uint32_t offset_in_cell(const std::byte* word) { return reinterpret_cast<uintptr_t>(word) % 8; }

}  // namespace

void StoreBuffer::add(std::byte* word, uint32_t bytes, uint64_t value, const Actor& by,
                      std::optional<uint64_t> due) {
  const uint32_t offset = offset_in_cell(word);
  Store& store = stores_[word - offset];
  // A cell holds back one thread's weak stores, or one atomic store. Any store may arrive at any time.
  if (store.by != by || store.due || due)
    deliver(word - offset, std::exchange(store, {.by = by, .due = due}));
  std::memcpy(&store.value[offset], &value, bytes);
  store.bytes |= ((1U << bytes) - 1) << offset;
  if (due) arrivals_.emplace(*due, word - offset);
}

void StoreBuffer::release(const Observer& by) {
  std::erase_if(stores_, [&](const auto& entry) {
    const auto& [cell, store] = entry;
    Observer lane = by;
    if ((by.lanes & store.by.lanes) != 0) lane.lanes = store.by.lanes;
    if (!lane.follows(store.by)) return false;
    deliver(cell, store);
    return true;
  });
}

void StoreBuffer::before_load(std::byte* word) {
  if (const auto held = stores_.extract(word - offset_in_cell(word))) deliver(held.key(), held.mapped());
}

void StoreBuffer::drain() {
  for (const auto& [cell, store] : stores_) deliver(cell, store);
  discard();
}

void StoreBuffer::discard() {
  stores_ = decltype(stores_)();
  arrivals_ = {};
}

void StoreBuffer::deliver_next() {
  const auto [due, cell] = arrivals_.top();
  arrivals_.pop();
  const auto held = stores_.find(cell);
  if (held == stores_.end() || held->second.due != due) return;
  deliver(cell, held->second);
  stores_.erase(held);
}

// In the widest aligned words, so that none is torn.
void StoreBuffer::deliver(std::byte* cell, const Store& store) {
  const auto value = std::bit_cast<uint64_t>(store.value);
  for (uint32_t left = store.bytes, bytes = 8; left != 0; bytes /= 2) {
    for (uint32_t offset = 0; offset < 8; offset += bytes) {
      const uint32_t word = ((1U << bytes) - 1) << offset;
      if ((left & word) != word) continue;
      (store.due ? release_word : store_word)(cell + offset, bytes, value >> 8 * offset);
      left &= ~word;
    }
  }
}

}  // namespace agentgpu::emulator
