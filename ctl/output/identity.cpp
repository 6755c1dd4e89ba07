#include "ctl/output/identity.hpp"

#include <fmt/core.h>

#include <charconv>

namespace agentgpu::ctl {
namespace {

constexpr size_t kHalfDigits = 16;

bool parse_half(std::string_view digits, uint64_t& half) {
  return std::from_chars(digits.begin(), digits.end(), half, 16).ptr == digits.end();
}

}  // namespace

std::string hash_text(Session session) { return fmt::format("{:016x}{:016x}", session.high, session.low); }

std::optional<Session> parse_hash(std::string_view text) {
  Session session{};
  const bool is_valid = text.size() == 2 * kHalfDigits &&
                        parse_half(text.substr(0, kHalfDigits), session.high) &&
                        parse_half(text.substr(kHalfDigits), session.low);
  return is_valid ? std::optional(session) : std::nullopt;
}

Json identity_json(std::string_view key, Session session) {
  return key.empty() ? Json::object().set("hash", hash_text(session)) : Json::object().set("session", key);
}

}  // namespace agentgpu::ctl
