#include "cluster/database/page_log.hpp"

#include <cstring>

#include "shm/protocol.hpp"
#include "shm/store_protocol.hpp"

namespace agentgpu::cluster {
namespace {

// The new bytes follow.
struct Change {
  uint32_t page;
  uint16_t offset;
  uint16_t bytes;
};

// Pages are compared in pieces of this size. A gap that is any shorter would save nothing.
constexpr size_t kPieceBytes = 2 * sizeof(Change);

}  // namespace

void log_changes(std::string& changes, uint32_t number, const store::Page& before, const store::Page& after) {
  const auto differs = [&](size_t at) { return std::memcmp(&before[at], &after[at], kPieceBytes) != 0; };
  const size_t size_before = changes.size();
  for (size_t at = 0; at < after.size(); at += kPieceBytes) {
    const size_t start = at;
    while (at < after.size() && differs(at)) at += kPieceBytes;
    if (at == start) continue;
    changes += shm::as_body(Change{number, static_cast<uint16_t>(start), static_cast<uint16_t>(at - start)});
    changes += shm::as_body(after).substr(start, at - start);
  }
  if (changes.size() == size_before) changes += shm::as_body(Change{number, 0, 0});
}

bool apply_changes(std::string_view changes, Pages& pages) {
  for (shm::Unpacker rest(changes); !rest.is_empty();) {
    const auto change = rest.take<Change>();
    const std::string_view bytes = rest.take(change.bytes);
    if (rest.is_short() || change.offset + bytes.size() > store::kPageBytes) return false;
    std::ranges::copy(bytes, pages[change.page].begin() + change.offset);
  }
  return true;
}

}  // namespace agentgpu::cluster
