#include "ctl/cluster/namespaces.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "ctl/commands.hpp"
#include "program/suggest.hpp"
#include "shm/limits.hpp"

namespace agentgpu::ctl {
namespace {

constexpr std::string_view kUserInFolder = "uid:";
constexpr std::string_view kUserInCluster = "shared:uid-";

// Any other name stays.
std::string with_prefix(const std::string& space, std::string_view before, std::string_view after) {
  const bool is_of_user = space.starts_with(before) && space.size() > before.size() &&
                          space.find_first_not_of("0123456789", before.size()) == std::string::npos;
  return is_of_user ? std::string(after) + space.substr(before.size()) : space;
}

void refuse_merging(const core::NewNames& names) {
  std::map<std::string_view, std::string_view> sources;
  for (const auto& [from, to] : names) {
    if (const auto [first, is_new] = sources.emplace(to, from); !is_new) {
      throw std::runtime_error(
          fmt::format("the namespaces {} and {} would both become {}; choose another with --namespace",
                      first->second, from, to));
    }
  }
}

}  // namespace

core::NewNames names_in_cluster(const std::set<std::string>& spaces, uid_t user, const std::string& own) {
  core::NewNames names;
  for (const std::string& space : spaces) {
    // A folder that was copied from elsewhere may have another owner now.
    const bool is_own =
        space == fmt::format("uid:{}", user) || (spaces.size() == 1 && space.starts_with(kUserInFolder));
    names[space] = is_own ? own : with_prefix(space, kUserInFolder, kUserInCluster);
  }
  refuse_merging(names);
  return names;
}

core::NewNames names_in_folder(const std::set<std::string>& spaces, uid_t user, const std::string& own) {
  const std::string users = fmt::format("uid:{}", user);
  core::NewNames names;
  for (const std::string& space : spaces) {
    const std::string usual = with_prefix(space, kUserInCluster, kUserInFolder);
    names[space] = space == own ? users : usual == users && spaces.contains(own) ? space : usual;
  }
  refuse_merging(names);
  return names;
}

std::string shared_space(const std::string& name) {
  const auto is_allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; };
  if (name.empty() || name.size() > limits::kNameBytes || !std::ranges::all_of(name, is_allowed)) {
    throw UsageError(fmt::format("--namespace: {} is not a name of up to {} letters, digits, _ and -",
                                 program::quote(name), limits::kNameBytes));
  }
  return "shared:" + name;
}

}  // namespace agentgpu::ctl
