#include "client/key.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <boost/locale/utf.hpp>

#include "shm/limits.hpp"
#include "shm/sharding.hpp"

namespace agentgpu::client {

const char* problem_with_key(std::string_view key) {
  namespace utf = boost::locale::utf;
  static_assert(limits::kKeyBytes == 200, "the message names the limit");
  if (key.empty() || key.size() > limits::kKeyBytes) return "a session's key has 1 to 200 bytes";
  uint8_t bits = 0;
  for (const char byte : key) bits |= static_cast<uint8_t>(byte);
  if (bits < 0x80) return nullptr;  // ASCII, which is far cheaper to check.
  for (const char* at = key.begin(); at != key.end();) {
    if (!utf::is_valid_codepoint(utf::utf_traits<char>::decode(at, key.end()))) {
      return "a session's key must be UTF-8";
    }
  }
  return nullptr;
}

agentgpu_session hash_key(std::string_view key) {
  const XXH128_hash_t hash = XXH3_128bits(key.data(), key.size());
  const shm::Key plain{hash.low64, hash.high64};
  const auto [low, high] = key.starts_with(shm::kSharedPrefix) ? shm::as_shared(plain) : plain;
  return {low, high};
}

}  // namespace agentgpu::client
