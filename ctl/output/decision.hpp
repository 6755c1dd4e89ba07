// A decision as JSON.
#pragma once

#include <functional>
#include <string_view>

#include "agentgpu/agentgpu.hpp"
#include "ctl/output/json.hpp"

namespace agentgpu::ctl {

using NameText = std::function<std::string_view(Name)>;

// A call's args, or the result.
Json values_json(const Decision& decision, const NameText& text);
Json open_indexes_json(const Decision& decision);

// Adds whichever of state, final, fault, call and result the decision has.
void add_outcome(Json& object, const Decision& decision, const NameText& text);

}  // namespace agentgpu::ctl
