// Real files, written through io_uring or with plain calls. Only journal/ uses this header.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "journal/disk.hpp"
#include "shm/descriptor.hpp"

namespace agentgpu::journal {

// Throws DiskError: "cannot VERB PATH: cause".
[[noreturn]] void fail(std::string_view verb, std::string_view path, int error);

// Throws DiskError unless `path` still leads to the open file. Writes to one that was removed succeed.
void require_in_place(int descriptor, const std::string& path);

// Containers and hardened kernels refuse it.
bool is_uring_allowed();
std::unique_ptr<File> make_uring_file(shm::Descriptor descriptor, std::string path);
std::unique_ptr<File> make_plain_file(shm::Descriptor descriptor, std::string path);

// The first `bytes` of a file, already read.
Disk::Contents map_contents(int descriptor, uint64_t bytes, std::string_view path);

}  // namespace agentgpu::journal
