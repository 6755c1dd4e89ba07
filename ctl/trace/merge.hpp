// Counts each call of a session once, however many records tell of it.
#pragma once

#include "ctl/trace/notes.hpp"
#include "ctl/trace/observation.hpp"

namespace agentgpu::ctl::trace {

// Marks as dropped the copies of a span, twins that share a response, spans that another wraps, and logs.
// What they knew passes to the observation that stays. Both slices are one session's, sorted by id, without
// rows.
void merge(const Slice<Observation>& observations, const Slice<Link>& links, Notes& notes);

// Only the twins, for calls that were merged in their traces and have since come together in a session.
void merge_twins(const Slice<Observation>& observations, Notes& notes);

}  // namespace agentgpu::ctl::trace
