// The findings as one page of HTML, which loads nothing and runs no script.
#pragma once

#include <string>

#include "ctl/plan/findings.hpp"

namespace agentgpu::ctl::plan {

// Solves some more settings, for the plots.
std::string report_page(const Corpus& corpus, const LoadOptions& options, const Findings& findings);

}  // namespace agentgpu::ctl::plan
