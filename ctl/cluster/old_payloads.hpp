// Takes the payloads of store format 1 into a store, as a Python runtime does when it opens their folder. No
// runtime will see that file once the state is in a cluster.
#pragma once

#include <string>

#include "store/store.hpp"

namespace agentgpu::ctl {

// It changes nothing in `folder`. The namespace must be empty, and the caller commits.
void take_in_old_payloads(const std::string& folder, store::Store& store, store::Id space);

}  // namespace agentgpu::ctl
