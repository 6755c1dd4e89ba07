#pragma once

#include <cstdio>
#include <string>

namespace agentgpu::daemon {

// A log that can't be written must not stop the daemon.
inline void log(const std::string& line) { std::fprintf(stderr, "agentgpud: %s\n", line.c_str()); }

}  // namespace agentgpu::daemon
