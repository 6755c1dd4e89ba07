#include "daemon/settings/cluster_flags.hpp"

#include <CLI/CLI.hpp>
#include <fstream>

#include "cluster/database/url.hpp"

namespace agentgpu::daemon {
namespace {

constexpr const char* kUrlVariable = "AGENTGPU_CLUSTER";

std::string url_in(const std::string& path) {
  std::ifstream file(path);
  std::string url;
  if (!(file >> url)) throw CLI::ValidationError("--cluster-file", "cannot read a URL from that file");
  return url.starts_with("\xEF\xBB\xBF") ? url.substr(3) : url;
}

std::string url_in_environment() {
  const char* const url = std::getenv(kUrlVariable);
  if (url == nullptr)
    throw CLI::ValidationError("--cluster", std::string("$") + kUrlVariable + " is not set");
  return url;
}

}  // namespace

ClusterFlags::ClusterFlags(CLI::App& app, Options& options, std::span<char*> arguments)
    : app_(app), options_(options), blanked_(cluster::blank_urls(arguments)) {
  CLI::Option* const state_dir = app.get_option("--state-dir");
  CLI::Option* const url =
      app.add_option("--cluster", options.cluster.url,
                     "Join the cluster in this PostgreSQL database; - takes the URL from $AGENTGPU_CLUSTER")
          ->type_name("URL")
          ->excludes(state_dir);
  app.add_option("--cluster-file", file_, "The same, with the URL in a file")
      ->type_name("FILE")
      ->excludes(state_dir, url);
  const auto set_address = [&options](const std::string& text) {
    try {
      options.cluster.address = cluster::Address::parse(text);
    } catch (const std::invalid_argument& error) {
      throw CLI::ValidationError("--advertise", error.what());
    }
  };
  app.add_option_function<std::string>(
         "--advertise", set_address,
         "Where other machines reach this one; else the address that reaches the "
         "database, and any port")
      ->type_name("HOST:PORT");
  app.add_flag_callback(
      "--never-lead", [&options] { options.cluster.may_lead = false; }, "Only relay, and open no port");
  app.add_option("--lease-ms", options.cluster.lease_ms,
                 "How long after this machine's death another takes the lead")
      ->check(CLI::Range(200, 60'000))
      ->capture_default_str();
  app.add_option("--namespace", space_, "The cluster's namespace for the daemon's own user and root")
      ->type_name("NAME")
      ->capture_default_str();
}

void ClusterFlags::finish() const {
  if (app_.count("--cluster") + app_.count("--cluster-file") == 0) {
    for (const char* const flag : {"--advertise", "--never-lead", "--lease-ms", "--namespace"}) {
      if (app_.count(flag) > 0) throw CLI::RequiresError(flag, "--cluster");
    }
    if (app_.count("--journal-slack-kb") > 0 && options_.state_dir.empty())
      throw CLI::RequiresError("--journal-slack-kb", "--state-dir or --cluster");
    return;
  }
  std::string& url = options_.cluster.url;
  if (app_.count("--cluster-file") > 0) url = url_in(file_);
  if (url.starts_with(cluster::kBlank) && !blanked_.empty()) url = blanked_;
  if (url == "-" || url.starts_with(cluster::kBlank)) url = url_in_environment();
  const auto check = [](const char* flag, const auto& use) {
    try {
      use();
    } catch (const std::invalid_argument& error) {
      throw CLI::ValidationError(flag, error.what());
    }
  };
  check("--cluster", [&] { return cluster::Url(url); });
  check("--namespace", [&] { options_.users.join_cluster(space_); });
}

void ClusterFlags::bequeath(const ClusterOptions& options) {
  if (!options.url.empty()) ::setenv(kUrlVariable, options.url.c_str(), 1);
}

}  // namespace agentgpu::daemon
