// From what the user asked for to loads of events.
#pragma once

#include <cstdint>

#include "ctl/plan/corpus.hpp"
#include "ctl/plan/load.hpp"
#include "ctl/plan/options.hpp"

namespace agentgpu::ctl::plan {

// Throws `UsageError` for options that contradict each other or pass a limit. Gives the sweep back, with the
// primary load's number of sessions if it has none.
Sweep checked(Sweep sweep, const LoadOptions& options);

// Reads the files, and says on standard error what it skipped. Throws if a load of the sweep can't be made.
Corpus make_corpus(const LoadOptions& options, const Sweep& sweep);

// A generated load may have no events.
Load make_load(const Corpus& corpus, const LoadOptions& options, uint32_t sessions);

}  // namespace agentgpu::ctl::plan
