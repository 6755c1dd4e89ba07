#include "ctl/trace/names.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "ctl/output/printable.hpp"
#include "ctl/output/text.hpp"
#include "ctl/trace/input.hpp"
#include "ctl/trace/limits.hpp"

namespace agentgpu::ctl::trace {

uint32_t Names::number(std::string_view text) {
  if (offsets_.size() * 4 > slots_.size() * 3) grow();
  uint32_t& slot = slot_of(text);
  if (slot != kFree) return slot;
  if (text_.size() + text.size() > UINT32_MAX) throw BadRecord("more names than the limit of 4 GiB");
  slot = size();
  text_ += text;
  offsets_.push_back(static_cast<uint32_t>(text_.size()));
  return slot;
}

uint32_t& Names::slot_of(std::string_view text) {
  for (size_t place = std::hash<std::string_view>()(text);; ++place) {
    uint32_t& slot = slots_[place & (slots_.size() - 1)];
    if (slot == kFree || (*this)[slot] == text) return slot;
  }
}

void Names::grow() {
  shrink();
  slots_.assign(std::bit_ceil(offsets_.size() * 2), kFree);
  for (uint32_t known = 0; known < size(); ++known) slot_of((*this)[known]) = known;
}

std::string checked_name(std::string_view name) {
  const bool is_plain = std::ranges::all_of(name, [](char c) { return c >= ' ' && c <= '~'; });
  std::string text = is_plain ? std::string(name) : printable(name);
  if (text.size() > kNameBytesMax)
    throw BadRecord(fmt::format("a session or route is longer than the limit of {} bytes", kNameBytesMax));
  return text;
}

uint32_t Sessions::number(std::string_view name) {
  if (const auto id = trace_id_in(name)) return number(*id);
  return add(checked_name(name), false);
}

uint32_t Sessions::number(const TraceId& id) {
  std::array<char, sizeof id.bytes + 1> key{};
  std::ranges::copy(id.bytes, key.begin() + 1);
  return add({key.data(), key.size()}, id.is_base64);
}

uint32_t Sessions::number(Value trace_id) {
  const auto id = trace_id_of(trace_id);
  return id ? number(*id) : number(trace_id.text());
}

uint32_t Sessions::add(std::string_view key, bool is_base64) {
  const uint32_t session = keys_.number(key);
  if (session == kRecordsMax) throw BadRecord("more sessions than the limit of " + grouped(kRecordsMax));
  if (session == is_base64_.size()) is_base64_.push_back(is_base64);
  if (!is_base64) is_base64_[session] = false;
  return session;
}

std::string_view Sessions::spell(uint32_t session, Letters& letters) const {
  const std::string_view key = keys_[session];
  if (!key.starts_with('\0')) return key;
  const bool is_base64 = is_base64_[session];
  const std::string_view digits = is_base64 ? kBase64Digits : kHexDigits;
  const int digit_bits = is_base64 ? 6 : 4;
  char* next = letters.data();
  unsigned pending = 0;
  int bits = 0;
  for (const unsigned char byte : key.substr(1)) {
    pending = pending << 8 | byte;
    for (bits += 8; bits >= digit_bits; bits -= digit_bits)
      *next++ = digits[pending >> (bits - digit_bits) & (digits.size() - 1)];
  }
  if (is_base64) {
    *next++ = digits[pending << (digit_bits - bits) & (digits.size() - 1)];
    next = std::fill_n(next, 2, '=');
  }
  return {letters.data(), next};
}

std::string Sessions::name(uint32_t session) const {
  Letters letters;
  return std::string(spell(session, letters));
}

bool Sessions::is_hex(uint32_t session) const {
  return keys_[session].starts_with('\0') && !is_base64_[session];
}

// Hex sorts as its bytes do.
bool Sessions::precedes(uint32_t one, uint32_t other) const {
  if (is_hex(one) && is_hex(other)) return keys_[one] < keys_[other];
  std::array<Letters, 2> letters;
  return spell(one, letters[0]) < spell(other, letters[1]);
}

std::vector<uint32_t> Sessions::sorted() {
  keys_.shrink();
  // Looking a name up misses the cache. Its first bits, kept above its number, settle most comparisons.
  constexpr int kNumberBits = std::bit_width(kRecordsMax);
  const auto number_of = [](uint64_t entry) {
    return static_cast<uint32_t>(entry % (uint64_t{1} << kNumberBits));
  };
  std::vector<uint64_t> entries(keys_.size());
  bool are_all_hex = true;
  for (uint32_t session = 0; session < entries.size(); ++session) are_all_hex &= is_hex(session);
  for (uint32_t session = 0; session < entries.size(); ++session) {
    Letters letters;
    const std::string_view name = are_all_hex ? keys_[session].substr(1) : spell(session, letters);
    uint64_t head = 0;
    for (size_t at = 0; at < sizeof head; ++at)
      head = head << 8 | (at < name.size() ? static_cast<uint8_t>(name[at]) : 0U);
    entries[session] = head >> kNumberBits << kNumberBits | session;
  }
  std::sort(entries.begin(), entries.end(), [&](uint64_t a, uint64_t b) {
    return (a ^ b) >> kNumberBits != 0 ? a < b : precedes(number_of(a), number_of(b));
  });
  std::vector<uint32_t> order(entries.size());
  std::ranges::transform(entries, order.begin(), number_of);
  return order;
}

}  // namespace agentgpu::ctl::trace
