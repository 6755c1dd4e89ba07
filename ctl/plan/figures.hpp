// What `plan` and `replay` both say of a load under one setting.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "ctl/output/json.hpp"
#include "ctl/plan/bounds.hpp"
#include "ctl/plan/options.hpp"

namespace agentgpu::ctl::plan {

// Each is 0 if there are no events.
struct Shares {
  double fixed;
  double exact;
  double upper;
};

inline Shares shares_of(const Bounds& bounds, uint64_t events) {
  const auto share = [&](uint64_t part) {
    return static_cast<double>(part) / static_cast<double>(std::max<uint64_t>(events, 1));
  };
  return {share(bounds.fixed), share(bounds.exact), share(bounds.upper)};
}

struct Figures {
  Setting setting;
  uint64_t events;
  std::optional<double> events_per_second;  // None if no time passes.
  Bounds bounds;
  Shares shares;
};

inline Figures figures_of(const Load& load, const Setting& setting) {
  const uint64_t events = load.events.size();
  const Bounds bounds = solve(load, setting.min_batch, setting.deadline_ns);
  std::optional<double> rate;
  if (load.duration_ns > 0) rate = static_cast<double>(events) * 1e9 / static_cast<double>(load.duration_ns);
  return {setting, events, rate, bounds, shares_of(bounds, events)};
}

inline Json& set_shares(Json& json, const Shares& shares) {
  return json.set("fixed_share", shares.fixed)
      .set("exact_share", shares.exact)
      .set("upper_share", shares.upper);
}

inline Json json_of(const Figures& figures) {
  const Setting& setting = figures.setting;
  Json json = Json::object();
  json.set("sessions", setting.sessions == kAsRecorded ? Json(nullptr) : Json(setting.sessions))
      .set("min_batch", setting.min_batch)
      .set("deadline_ns", setting.deadline_ns)
      .set("events", figures.events)
      .set("events_per_second", figures.events_per_second);
  return set_shares(json, figures.shares);
}

}  // namespace agentgpu::ctl::plan
