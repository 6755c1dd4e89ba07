// How these commands put dates, lengths of time, costs and usage.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "agentgpu/agentgpu_runs.hpp"
#include "ctl/commands.hpp"
#include "ctl/output/json.hpp"

namespace agentgpu::ctl::runs {

// "2026-01-31T09:30:00Z".
std::string date_phrase(int64_t ms);
// "840ms", "12.5s", "3h04m".
std::string length_phrase(int64_t ms);
std::string cost_phrase(double cost, bool is_estimated);
// "tenant=acme user=u7".
std::string labels_phrase(const Labels& labels);
// The start of a text, cut between characters.
std::string_view first_bytes(std::string_view text, size_t bytes);
// The same, with spaces for its line feeds.
std::string preview_of(std::string_view text, size_t bytes);

Json usage_json(const agentgpu_usage& usage, bool is_estimated);
Json labels_json(const Labels& labels);

// Where else a run that was not found may be. Often empty.
std::string elsewhere_hint(const Options& options);

}  // namespace agentgpu::ctl::runs
