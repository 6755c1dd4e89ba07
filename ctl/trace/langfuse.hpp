// What Langfuse's exports have in common with the spans that its SDK writes.
#pragma once

#include <cstdint>
#include <optional>

#include "ctl/trace/conventions.hpp"
#include "ctl/trace/value.hpp"

namespace agentgpu::ctl::trace {

// Empty unless it is the type of an observation.
std::optional<Role> role_of_observation(Value type);

// From `usageDetails`, which may be JSON in a string.
Tokens tokens_of_observation(Value details);

}  // namespace agentgpu::ctl::trace
