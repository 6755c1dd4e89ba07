#include "cluster/peers/file_mirror.hpp"

#include <unistd.h>
#include <xxhash.h>

#include <array>
#include <optional>

#include "cluster/peers/protocol.hpp"
#include "shm/atomics.hpp"
#include "shm/mapping.hpp"
#include "shm/store_protocol.hpp"

namespace agentgpu::cluster {
namespace {

// The bytes follow.
struct PageHead {
  uint32_t offset;
  uint32_t bytes;
};

}  // namespace

// Reading through a mapping would fill the file's holes with memory.
void FileMirror::add_changes(std::string& body, int file, size_t bytes) {
  std::array<char, shm::kPageBytes> page;
  for (off_t at = ::lseek(file, 0, SEEK_DATA); at >= 0 && static_cast<size_t>(at) < bytes;
       at = ::lseek(file, at + std::ssize(page), SEEK_DATA)) {
    const auto count = static_cast<size_t>(shm::checked(
        ::pread(file, page.data(), std::min(page.size(), bytes - at), at), "cannot read shared memory"));
    const uint64_t hash = XXH3_64bits(page.data(), count);
    if (std::exchange(hashes_[at], hash) == hash) continue;
    body += shm::as_body(PageHead{static_cast<uint32_t>(at), static_cast<uint32_t>(count)});
    body.append(page.data(), count);
  }
}

void apply_pages(std::string_view pages, std::span<char> copy) {
  std::optional<uint64_t> first_word;
  for (shm::Unpacker rest(pages); !rest.is_empty();) {
    auto [offset, bytes] = rest.take<PageHead>();
    std::string_view page = rest.take(bytes);
    if (rest.is_short() || uint64_t{offset} + bytes > copy.size())
      throw Broken("it sent a page that doesn't fit");
    if (offset == 0 && bytes >= sizeof(uint64_t)) {
      first_word = shm::body_of<uint64_t>(page);
      page.remove_prefix(offset = sizeof(uint64_t));
    }
    std::ranges::copy(page, copy.begin() + offset);
  }
  if (first_word)
    shm::store(*reinterpret_cast<uint64_t*>(copy.data()), *first_word, std::memory_order_release);
}

}  // namespace agentgpu::cluster
