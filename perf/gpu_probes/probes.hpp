// The probes. Each measures what the CUDA engine takes for granted, and throws if it isn't so.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace agentgpu::probes {

// Set by --small, for a rehearsal: a probe then takes all of its steps, but few of each, and does not judge
// how the GPU is shared between processes.
inline bool is_small = false;

template <typename T>
T sized(T full, T small) {
  return is_small ? small : full;
}

// The members of one JSON object. A probe adds them as it goes, so a failure keeps what was found before it.
class Findings {
 public:
  template <typename NumberOrBool>
  void add(std::string_view name, NumberOrBool value) {
    add_json(name, fmt::format("{}", value));
  }
  void add_text(std::string_view name, std::string_view text);
  void add_percentiles(std::string_view name, std::vector<int64_t> samples);

  [[nodiscard]] std::string json() const { return "{" + members_ + "}"; }

 private:
  void add_json(std::string_view name, std::string_view json);

  std::string members_;
};

void probe_device(Findings& findings);
void probe_registration(Findings& findings);
void probe_records(Findings& findings);
void probe_costs(Findings& findings);
void probe_parking(Findings& findings);
void probe_sigkill(Findings& findings);
void probe_neighbour(Findings& findings);

}  // namespace agentgpu::probes
