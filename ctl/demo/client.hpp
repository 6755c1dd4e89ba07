// One client of the demo.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ctl/demo/script.hpp"
#include "ctl/demo/tally.hpp"

namespace agentgpu::ctl::demo {

// Each client has up to about this many decisions to come. They fit its rings with room to spare, so
// the engine never has to merge two notices.
inline constexpr uint32_t kWindow = 512;

// Drives the sessions from `first` up to `end`, all live at once. Session n follows script n modulo
// their number. Throws at the first decision that is not the script's.
Tally drive_sessions(const std::string& socket, const std::vector<Script>& scripts, uint32_t first,
                     uint32_t end);

}  // namespace agentgpu::ctl::demo
