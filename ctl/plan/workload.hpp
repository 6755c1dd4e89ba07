// From what the user asked for to loads of events.
#pragma once

#include <cstdint>

#include "ctl/plan/load.hpp"
#include "ctl/plan/options.hpp"
#include "ctl/plan/panel.hpp"

namespace agentgpu::ctl::plan {

// Reads the files, and says on standard error what it skipped. Throws `UsageError` for options that
// contradict each other, for which it must know whether `--sessions` was given.
Panel make_panel(const LoadOptions& options, bool has_sessions);

// A generated load may have no events.
Load make_load(const Panel& panel, const LoadOptions& options, uint32_t sessions);
Load make_load(const LoadOptions& options, uint32_t sessions);

}  // namespace agentgpu::ctl::plan
