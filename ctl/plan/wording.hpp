// The findings in words, which the terminal and the page share. Users' text in them is not yet escaped.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "ctl/output/text.hpp"
#include "ctl/plan/findings.hpp"

namespace agentgpu::ctl::plan {

// Two digits, and so never "0%" for what is not nothing.
std::string rough_percent(double share);
std::string rough_number(double number);
std::string rate_text(double events_per_second);

// Labels and values that say where the events came from.
std::vector<std::pair<std::string, std::string>> describe(const Corpus& corpus, const LoadOptions& options,
                                                          const Findings& findings);

// The heading comes first.
Table table_of(const std::vector<Row>& rows);

const char* headline_of(Verdict verdict);
// The sentences that bear the headline out.
std::vector<std::string> reasons_of(const Findings& findings);

}  // namespace agentgpu::ctl::plan
