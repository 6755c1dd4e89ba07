#include "ctl/cluster/url_argument.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "cluster/database/url.hpp"
#include "ctl/commands.hpp"

namespace agentgpu::ctl {
namespace {

constexpr char kBlank = '*';

bool takes_value(std::string_view flag) {
  return flag == "--socket" || flag == "--folder" || flag == "--user" || flag == "--state-dir" ||
         flag == "--cluster" || flag == "--namespace";
}

// To these a URL may be data, such as a key, a label or a reason.
bool takes_any_text(std::string_view command) {
  return std::ranges::count(std::array{"approvals", "approve", "cancel", "deny", "history", "run", "runs",
                                       "session", "sessions", "signal", "tail"},
                            command) > 0;
}

}  // namespace

UrlArgument::UrlArgument(std::span<char*> arguments) {
  std::string_view command;
  bool is_misplaced = false;
  for (size_t i = 1; i < arguments.size(); ++i) {
    const std::string_view word = arguments[i];
    const size_t equals = word.find('=');
    const size_t start =
        equals != std::string_view::npos && takes_value(word.substr(0, equals)) ? equals + 1 : 0;
    const bool is_value = start > 0 || takes_value(arguments[i - 1]);
    const bool has_secret =
        word.find("://") != std::string_view::npos || word.find("password=") != std::string_view::npos;
    const bool is_data = !is_value && takes_any_text(command);
    if (command == "cluster" ? has_secret : !is_data && cluster::is_url(word.substr(start))) {
      is_misplaced |= is_value || command != "cluster";
      url_ = word;
      std::fill_n(arguments[i] + start, word.size() - start, kBlank);
    } else if (command.empty() && !is_value && !word.starts_with('-')) {
      command = word;
    }
  }
  if (is_misplaced) {
    throw UsageError(
        "a cluster's URL is an argument of `cluster status`, `import` and `export` only; other commands "
        "reach a cluster through the --socket of any of its machines");
  }
}

std::string UrlArgument::url_for(const std::string& parsed) const {
  if (parsed != "-") return is_blanked(parsed) ? url_ : parsed;
  if (const auto url = url_in_environment()) return *url;
  throw UsageError("URL: $AGENTGPU_CLUSTER is not set");
}

void UrlArgument::refuse_as_folder(const std::string& parsed) const {
  if (parsed == "-" || is_blanked(parsed))
    throw UsageError("FOLDER is a URL; write `cluster import FOLDER URL` or `cluster export URL FOLDER`");
}

bool UrlArgument::is_blanked(const std::string& parsed) const {
  return !url_.empty() && !parsed.empty() && parsed.find_first_not_of(kBlank) == std::string::npos;
}

std::optional<std::string> url_in_environment() {
  const char* const url = std::getenv("AGENTGPU_CLUSTER");
  return url != nullptr && *url != '\0' ? std::optional<std::string>(url) : std::nullopt;
}

}  // namespace agentgpu::ctl
