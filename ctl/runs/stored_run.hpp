// A run's records, for a reader that takes each once.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>

#include "ctl/runs/daemon_link.hpp"
#include "program/suggest.hpp"

namespace agentgpu::ctl::runs {

// The steps so far are still worth showing.
class Gap : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct StoredRun {
  // Each is freed as it is read.
  std::optional<Record> find(const std::string& name) {
    last_name = name;
    const auto found = payloads.extract(name);
    return found ? std::optional(parse_record(found.mapped())) : std::nullopt;
  }

  Record take(const std::string& name) {
    if (std::optional<Record> record = find(name)) return std::move(*record);
    throw Gap("the store lacks " + program::quote(name));
  }

  Payloads payloads;
  std::string last_name = {};
};

}  // namespace agentgpu::ctl::runs
