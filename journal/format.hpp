// The names of journal files, and the headers of files and blocks. See docs/reference/journal-format.md.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace agentgpu::journal {

// Each version only adds kinds of record, so one reader takes them all.
inline constexpr uint32_t kFormatVersion = 3;
inline constexpr size_t kFileHeaderBytes = 32;
// A block is handed to the writer with this much room before its body.
inline constexpr size_t kBlockHeaderBytes = 32;
// A block is held in memory whole, and goes to the disk in one write.
inline constexpr size_t kBodyBytesMax = 256 << 20;

// Every later version keeps this layout, so that a newer file is never taken for a damaged one.
struct FileHeader {
  char magic[8];
  uint64_t salt;
  uint64_t first_sequence;
  uint32_t version;
  uint32_t check;  // Of all before it.
};

struct BlockHeader {
  uint64_t salt;  // The file's. No client knows it, so none can forge a header.
  uint64_t sequence;
  uint64_t body_hash;
  uint32_t body_bytes;  // None in an end mark.
  uint32_t check;       // Of all before it.
};

static_assert(sizeof(FileHeader) == kFileHeaderBytes && sizeof(BlockHeader) == kBlockHeaderBytes);
static_assert(std::endian::native == std::endian::little);

template <typename Header>
std::string_view bytes_of(const Header& header) {
  return {reinterpret_cast<const char*>(&header), sizeof header};
}

std::string file_name(uint64_t generation);
// None unless it is the name of a journal file.
std::optional<uint64_t> generation_of(std::string_view name);
// What a file is called until it is on disk.
std::string temporary_name(std::string_view name);

FileHeader make_file_header(uint64_t salt, uint64_t first_sequence, uint32_t version = kFormatVersion);
BlockHeader make_block_header(uint64_t salt, uint64_t sequence, std::string_view body);

// The header that `bytes` begin with, if it is intact.
std::optional<FileHeader> read_file_header(std::string_view bytes);
std::optional<BlockHeader> read_block_header(std::string_view bytes);
// The body of the block that `bytes` begin with, if it is intact.
std::optional<std::string_view> read_body(const BlockHeader& header, std::string_view bytes);

}  // namespace agentgpu::journal
