// What namespaces are called on the other side of an import or an export. A folder's are mostly named by uid,
// and a cluster has no such names, since uids differ between machines.
#pragma once

#include <sys/types.h>

#include <set>
#include <string>

#include "core/durable/state_tools.hpp"

namespace agentgpu::ctl {

// These two give a name to each of `spaces`, and throw if two would get the same. `own` is the cluster's
// namespace that stands for the user's, such as "shared:default".
core::NewNames names_in_cluster(const std::set<std::string>& spaces, uid_t user, const std::string& own);
core::NewNames names_in_folder(const std::set<std::string>& spaces, uid_t user, const std::string& own);

// "shared:NAME". Throws `UsageError` for a name that no daemon would take.
std::string shared_space(const std::string& name);

}  // namespace agentgpu::ctl
