// `agentgpuctl cluster status`, `import` and `export`.
#pragma once

#include <optional>
#include <string>

#include "ctl/commands.hpp"

namespace agentgpu::ctl {

struct TransferOptions {
  std::string folder;
  std::string url;
  std::string space = "default";  // Without "shared:".
};

// Without a URL, it asks this machine's daemon.
int run_cluster_status(const Options& options, const std::optional<std::string>& url);
int run_import(const Options& options, const TransferOptions& transfer);
int run_export(const Options& options, const TransferOptions& transfer);

}  // namespace agentgpu::ctl
