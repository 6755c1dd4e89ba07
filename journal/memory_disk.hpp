// A disk in memory, for the self-test.
#pragma once

#include <memory>

#include "journal/disk.hpp"

namespace agentgpu::journal {

// A folder that lasts only as long as this object, and never fails. Every commit finishes at once.
std::unique_ptr<Disk> make_memory_disk();

}  // namespace agentgpu::journal
