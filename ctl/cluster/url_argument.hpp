// Keeps a cluster's URL, which may hold a password, out of the process list and the parser's messages.
#pragma once

#include <optional>
#include <span>
#include <string>

namespace agentgpu::ctl {

class UrlArgument {
 public:
  // Overwrites it among the arguments. Throws `UsageError` for one that is out of place.
  explicit UrlArgument(std::span<char*> arguments);

  // Takes what the parser found in the URL's place. A "-" stands for the environment's.
  [[nodiscard]] std::string url_for(const std::string& parsed) const;
  // Throws `UsageError` if the parser found the URL in a folder's place.
  void refuse_as_folder(const std::string& parsed) const;

 private:
  [[nodiscard]] bool is_blanked(const std::string& parsed) const;

  std::string url_;
};

// From $AGENTGPU_CLUSTER.
std::optional<std::string> url_in_environment();

}  // namespace agentgpu::ctl
