#include "cluster/database/compression.hpp"

#include <lz4.h>

#include <cstdint>
#include <cstring>

#include "shm/assert.hpp"

namespace agentgpu::cluster {
namespace {

using Length = int32_t;
constexpr int64_t kRatioMax = 255;  // LZ4's.

char* at_least(size_t bytes, std::string& room) {
  if (room.size() < bytes) room.resize(bytes);
  return room.data();
}

}  // namespace

std::string_view compress(std::string_view bytes, std::string& room) {
  AGENTGPU_ASSERT(bytes.size() <= LZ4_MAX_INPUT_SIZE);
  const auto length = static_cast<Length>(bytes.size());
  const int most = LZ4_compressBound(length);
  char* const start = at_least(sizeof length + most, room);
  std::memcpy(start, &length, sizeof length);
  const int compressed =
      LZ4_compress_default(bytes.data(), start + sizeof length, static_cast<int>(bytes.size()), most);
  AGENTGPU_ASSERT(compressed > 0);
  return {start, sizeof length + compressed};
}

std::optional<std::string_view> decompress(std::string_view stored, std::string& room) {
  Length length = 0;
  if (stored.size() < sizeof length) return std::nullopt;
  std::memcpy(&length, stored.data(), sizeof length);
  stored.remove_prefix(sizeof length);
  if (length < 0 || length > kRatioMax * std::ssize(stored)) return std::nullopt;
  char* const start = at_least(length, room);
  if (LZ4_decompress_safe(stored.data(), start, static_cast<int>(stored.size()), length) != length)
    return std::nullopt;
  return std::string_view(start, length);
}

}  // namespace agentgpu::cluster
