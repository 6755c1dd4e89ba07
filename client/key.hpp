// Checks and hashes a session's key.
#pragma once

#include <string_view>

#include "agentgpu/agentgpu.h"

namespace agentgpu::client {

// Why the text is no key, or null if it is one.
const char* problem_with_key(std::string_view key);

agentgpu_session hash_key(std::string_view key);

}  // namespace agentgpu::client
