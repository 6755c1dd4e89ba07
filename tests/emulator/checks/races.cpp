#include "tests/emulator/checks/races.hpp"

#include <algorithm>

namespace agentgpu::emulator {
namespace {

// What the manual calls morally strong.
bool are_atomic(const Access& a, const Access& b) {
  const auto needed = static_cast<uint64_t>(a.block == b.block ? Scope::kBlock : Scope::kDevice);
  return a.scope >= needed && b.scope >= needed && a.bytes == b.bytes;
}

bool conflict(const Access& a, const Access& b) {
  return (a.writes | b.writes) != 0 && (a.bytes & b.bytes) != 0 && !are_atomic(a, b);
}

bool are_alike(const Access& a, const Access& b) {
  return a.block == b.block && a.bytes == b.bytes && a.writes == b.writes && a.scope == b.scope;
}

}  // namespace

const Access* AccessHistory::add(uint64_t position, const Observer& by, uint32_t pc, uint8_t bytes, bool writes,
                                 Scope scope) {
  std::unique_ptr<Page>& page = pages_[position / kPageBytes];
  if (page == nullptr) page = std::make_unique<Page>();
  auto& accesses = (*page)[position % kPageBytes / 8].accesses;

  Access access{0, 0, writes, 0, by.lanes, by.block, by.warp, bytes};
  access.since = by.since & ((Time{1} << 41) - 1);
  access.pc = pc & ((1U << Access::kPcBits) - 1);
  access.scope = static_cast<uint64_t>(scope) & 3;

  Access* alike = nullptr;
  for (Access& earlier : accesses) {
    if (conflict(earlier, access) && !by.follows(earlier.actor())) return &earlier;
    if (are_alike(earlier, access)) alike = &earlier;
  }
  if (alike == nullptr) {
    *std::ranges::min_element(accesses, {}, [](const Access& a) { return Time{a.since}; }) = access;
    return nullptr;
  }
  // One entry stands for both. If they are ordered, whatever races with the first races with the second.
  if (!by.follows(alike->actor())) {
    access.lanes |= alike->lanes;
    if (alike->warp != access.warp) access.warp = Actor::kSeveralWarps;
  }
  *alike = access;
  return nullptr;
}

}  // namespace agentgpu::emulator
