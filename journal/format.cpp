#include "journal/format.hpp"

#include <fmt/core.h>
#include <xxhash.h>
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>  // The same hash, with the processor's widest vectors.
#endif

#include <charconv>
#include <cstddef>

namespace agentgpu::journal {
namespace {

constexpr std::string_view kPrefix = "journal-";
constexpr std::string_view kMagic = "AGPUJRNL";

uint64_t hash(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

template <typename Header>
uint32_t check_of(const Header& header) {
  return static_cast<uint32_t>(hash(bytes_of(header).substr(0, offsetof(Header, check))));
}

template <typename Header>
std::optional<Header> read_checked(std::string_view bytes) {
  Header header;
  if (bytes.copy(reinterpret_cast<char*>(&header), sizeof header) < sizeof header) return {};
  if (header.check != check_of(header)) return {};
  return header;
}

}  // namespace

std::string file_name(uint64_t generation) { return fmt::format("{}{:010}", kPrefix, generation); }

std::optional<uint64_t> generation_of(std::string_view name) {
  if (!name.starts_with(kPrefix)) return {};
  uint64_t generation = 0;
  std::from_chars(name.begin() + kPrefix.size(), name.end(), generation);
  if (name != file_name(generation)) return {};
  return generation;
}

std::string temporary_name(std::string_view name) { return fmt::format("unfinished-{}", name); }

FileHeader make_file_header(uint64_t salt, uint64_t first_sequence, uint32_t version) {
  FileHeader header{{}, salt, first_sequence, version, 0};
  kMagic.copy(header.magic, sizeof header.magic);
  header.check = check_of(header);
  return header;
}

BlockHeader make_block_header(uint64_t salt, uint64_t sequence, std::string_view body) {
  BlockHeader header{salt, sequence, hash(body), static_cast<uint32_t>(body.size()), 0};
  header.check = check_of(header);
  return header;
}

std::optional<FileHeader> read_file_header(std::string_view bytes) {
  return bytes.starts_with(kMagic) ? read_checked<FileHeader>(bytes) : std::nullopt;
}

std::optional<BlockHeader> read_block_header(std::string_view bytes) {
  return read_checked<BlockHeader>(bytes);
}

std::optional<std::string_view> read_body(const BlockHeader& header, std::string_view bytes) {
  const std::string_view body = bytes.substr(kBlockHeaderBytes, header.body_bytes);
  if (body.size() != header.body_bytes || hash(body) != header.body_hash) return {};
  return body;
}

}  // namespace agentgpu::journal
