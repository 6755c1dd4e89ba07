// What a state folder holds, and how the commands that check or copy one show it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "core/durable/state_tools.hpp"
#include "ctl/output/json.hpp"
#include "store/verify.hpp"

namespace agentgpu::ctl {

// The Python package writes it once a runtime there has had a store of the user's.
inline constexpr const char* kOwnStoreFile = "own-store";

struct Contents {
  core::Findings journal;
  store::Counts store;
  std::optional<uint64_t> old_payloads;
};

// In a folder that nothing writes to.
Contents verify_files(const std::string& folder);

// `copy` is what would lack its payloads, such as "a backup".
void refuse_own_store(const std::string& folder, std::string_view copy);

Json contents_json(const std::string& folder, const Contents& contents);
void print_contents(std::string_view heading, const Contents& contents);

}  // namespace agentgpu::ctl
