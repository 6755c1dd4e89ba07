// A private PostgreSQL, with only a socket in a temporary folder.
#pragma once

#include <string>

namespace agentgpu::test {

// Of a new schema. The first call starts the server, which ends with this program. If none is installed, it
// skips.
std::string new_cluster_url();

}  // namespace agentgpu::test
