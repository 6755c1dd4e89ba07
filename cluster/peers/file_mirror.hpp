// Keeps a copy of a large, mostly empty file on another machine, by sending the pages that have changed.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>

namespace agentgpu::cluster {

class FileMirror {
 public:
  // Adds the pages among the first `bytes` that differ from those of its last call. The other side's copy
  // starts as zeros.
  void add_changes(std::string& body, int file, size_t bytes);

 private:
  std::unordered_map<uint64_t, uint64_t> hashes_;  // By offset.
};

// The first 8 bytes of the copy come last, with release, so they can say how much of the rest may be read.
// Throws `Broken` if a page lies outside it.
void apply_pages(std::string_view pages, std::span<char> copy);

}  // namespace agentgpu::cluster
