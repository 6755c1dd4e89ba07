// Counts, sizes and times in a few characters, with their units.
#pragma once

#include <cstdint>
#include <string>

#include "shm/amount_name.hpp"

namespace agentgpu::ctl {

// Each in three digits: "1.28M", "212 MB", "1.31ms".
std::string brief(double number);
std::string brief_bytes(uint64_t bytes);
std::string brief_time(int64_t ns);

// In its two largest units: "45s", "3m12s", "2d04h".
std::string brief_age(int64_t ns);

// A part of a shared amount: "12.5000" of money, or "1,280".
std::string amount_phrase(const shm::AmountName& name, int64_t count);

}  // namespace agentgpu::ctl
