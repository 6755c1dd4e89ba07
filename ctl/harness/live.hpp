// A harness in a private daemon, on CLOCK_MONOTONIC.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ctl/harness/harness.hpp"
#include "ctl/harness/process.hpp"

namespace agentgpu::ctl::harness {

// `flags` go to the daemon, beside those that the setup needs. `wait` throws on a held signal.
std::unique_ptr<Harness> make_live(const Setup& setup, std::vector<std::string> flags,
                                   const HeldSignals& signals);

}  // namespace agentgpu::ctl::harness
