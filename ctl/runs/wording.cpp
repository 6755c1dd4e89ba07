#include "ctl/runs/wording.hpp"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "ctl/output/units.hpp"
#include "ctl/runs/commands.hpp"
#include "ctl/sessions/phrases.hpp"
#include "store/old_payloads.hpp"

namespace agentgpu::ctl::runs {

std::string date_phrase(int64_t ms) { return fmt::format("{:%FT%T}Z", fmt::gmtime(std::time_t{ms / 1000})); }

std::string length_phrase(int64_t ms) {
  constexpr int64_t kNsPerMs = 1'000'000;
  if (ms < 1000) return fmt::format("{}ms", std::max<int64_t>(ms, 0));
  return ms < 60'000 ? brief_time(ms * kNsPerMs) : brief_age(std::min(ms, INT64_MAX / kNsPerMs) * kNsPerMs);
}

std::string cost_phrase(double cost, bool is_estimated) {
  // One call often costs less than a thousandth.
  return fmt::format("{}{:.{}f}", is_estimated ? "~" : "", cost, cost > 0 && cost < 0.001 ? 6 : 4);
}

std::string labels_phrase(const Labels& labels) {
  std::string text;
  for (const auto& [name, value] : labels)
    text += fmt::format("{}{}={}", text.empty() ? "" : " ", name, value);
  return text;
}

std::string_view first_bytes(std::string_view text, size_t bytes) {
  while (bytes > 0 && bytes < text.size() && (text[bytes] & 0xC0) == 0x80) --bytes;
  return text.substr(0, bytes);
}

std::string preview_of(std::string_view text, size_t bytes) {
  std::string start(first_bytes(text, bytes));
  std::ranges::replace(start, '\n', ' ');
  return start;
}

Json usage_json(const agentgpu_usage& usage, bool is_estimated) {
  Json object = Json::object();
  object.set("steps", usage.steps).set("tool_calls", usage.tool_calls);
  object.set("input_tokens", usage.input_tokens).set("output_tokens", usage.output_tokens);
  return object.set("cost", usage.cost).set("estimated", is_estimated);
}

Json labels_json(const Labels& labels) {
  Json object = Json::object();
  for (const auto& [name, value] : labels) object.set(name, value);
  return object;
}

std::string elsewhere_hint(const Options& options) {
  if (options.folder && std::filesystem::exists(*options.folder + "/own-store"))
    return "; a runtime here has used a store of its own, which only Python can read";
  return namespace_hint(options);
}

void check_folder(const Options& options) {
  if (options.folder && store::has_old_payloads(*options.folder)) {
    throw std::runtime_error(
        fmt::format("the runs in {} were stored by an earlier release; open the folder once with this "
                    "release's agentgpu.Runtime, which takes them in",
                    *options.folder));
  }
}

}  // namespace agentgpu::ctl::runs
