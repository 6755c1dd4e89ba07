#include "tests/emulator/checks/races.hpp"

#include <algorithm>

namespace agentgpu::emulator {
namespace {

// What the manual calls morally strong.
bool are_atomic(const Access& a, const Access& b) {
  const Scope needed = a.block() == b.block() ? Scope::kBlock : Scope::kDevice;
  return a.scope() >= needed && b.scope() >= needed && a.bytes() == b.bytes();
}

bool conflict(const Access& a, const Access& b) {
  return (a.writes() || b.writes()) && (a.bytes() & b.bytes()) != 0 && !are_atomic(a, b);
}

}  // namespace

const Access* AccessHistory::add(uint64_t position, const Observer& by, uint32_t pc, uint8_t bytes,
                                 bool writes, Scope scope) {
  std::unique_ptr<Page>& page = pages_[position / kPageBytes];
  if (page == nullptr) page = std::make_unique<Page>();
  auto& accesses = (*page)[position % kPageBytes / 8].accesses;

  const Access access(by, pc, bytes, writes, scope);
  Actor actor = access.actor();
  Access* replaced = accesses.data();
  for (Access& earlier : accesses) {
    if (earlier.is_like(access) || (!replaced->is_like(access) && earlier.is_older_than(*replaced)))
      replaced = &earlier;
    if (by.follows(earlier.actor())) continue;
    if (conflict(earlier, access)) return &earlier;
    if (!earlier.is_like(access)) continue;
    // One entry stands for both. Had they been ordered, whatever raced with the first would with the second.
    actor.lanes |= earlier.actor().lanes;
    if (earlier.actor().warp != actor.warp) actor.warp = Actor::kSeveralWarps;
  }
  *replaced = Access(actor, pc, bytes, writes, scope);
  return nullptr;
}

}  // namespace agentgpu::emulator
