// Lengths of time as people write them, such as "50ms" or "1.5s".
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace agentgpu::shm {

// A number and one of ns, us, µs, ms, s, min and h. Throws `std::invalid_argument` with the cause.
int64_t parse_duration_ns(std::string_view text);

// In the largest unit that keeps the number at 1 or more, up to s. It parses back to the same.
std::string format_duration(int64_t ns);

}  // namespace agentgpu::shm
