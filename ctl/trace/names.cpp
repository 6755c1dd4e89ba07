#include "ctl/trace/names.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "ctl/text.hpp"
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

uint32_t Sessions::add(std::string_view key, bool is_base64) {
  const uint32_t session = keys_.number(key);
  if (session == is_base64_.size()) is_base64_.push_back(is_base64);
  if (!is_base64) is_base64_[session] = false;
  return session;
}

uint8_t Sessions::letter(uint32_t session, size_t place) const {
  const std::string_view key = keys_[session];
  const auto byte = [&](size_t at) { return at < key.size() ? static_cast<uint8_t>(key[at]) : uint8_t{0}; };
  if (!key.starts_with('\0')) return byte(place);

  const auto digit = [&](size_t bits) {
    const size_t first = place * bits;
    const unsigned pair = byte(1 + first / 8) << 8 | byte(2 + first / 8);
    return pair >> (16 - bits - first % 8) & ((1U << bits) - 1);
  };
  if (!is_base64_[session]) return place < 32 ? kHexDigits[digit(4)] : '\0';
  return place < 22 ? kBase64Digits[digit(6)] : place < 24 ? '=' : '\0';
}

std::string Sessions::name(uint32_t session) const {
  std::string text;
  while (const uint8_t next = letter(session, text.size())) text += static_cast<char>(next);
  return text;
}

bool Sessions::precedes(uint32_t one, uint32_t other) const {
  // Hex sorts as its bytes do.
  if (keys_[one].starts_with('\0') == keys_[other].starts_with('\0') && !is_base64_[one] &&
      !is_base64_[other])
    return keys_[one] < keys_[other];
  size_t place = 0;
  while (letter(one, place) != 0 && letter(one, place) == letter(other, place)) ++place;
  return letter(one, place) < letter(other, place);
}

std::vector<uint32_t> Sessions::sorted() {
  keys_.shrink();
  std::vector<uint32_t> order(keys_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [this](uint32_t one, uint32_t other) { return precedes(one, other); });
  return order;
}

}  // namespace agentgpu::ctl::trace
