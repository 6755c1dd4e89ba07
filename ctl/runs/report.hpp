// A run as one page of HTML: a summary, a timeline and the transcript. It has no script, and loads nothing.
#pragma once

#include <string>

#include "ctl/runs/run_view.hpp"

namespace agentgpu::ctl::runs {

std::string report_page(const RunView& view);

}  // namespace agentgpu::ctl::runs
