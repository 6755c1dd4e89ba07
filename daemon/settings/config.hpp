// The config file: TOML whose keys are the flags, with underscores for their dashes.
#pragma once

#include <istream>
#include <stdexcept>
#include <string>
#include <vector>

namespace agentgpu::daemon {

struct ConfigEntry {
  std::string flag;  // Without the leading dashes.
  std::vector<std::string> values;
  std::string place;  // "FILE:LINE".
};

class ConfigError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// `flags` are those that it may set. Throws with the place and the cause.
std::vector<ConfigEntry> read_config(std::istream& file, const std::string& path,
                                     const std::vector<std::string>& flags);

}  // namespace agentgpu::daemon
