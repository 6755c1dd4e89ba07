// How a session is named in output: by its key or, if its open gave none, by the key's hash.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "agentgpu/agentgpu.hpp"
#include "ctl/output/json.hpp"

namespace agentgpu::ctl {

// 32 hexadecimal digits, the high half first.
std::string hash_text(Session session);
std::optional<Session> parse_hash(std::string_view text);

// An object that starts with "session" or, for an empty key, with "hash".
Json identity_json(std::string_view key, Session session);

}  // namespace agentgpu::ctl
