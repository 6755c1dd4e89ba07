#include "tests/emulator/runtime/kernels.hpp"

#include <cstring>

#include "tests/emulator/fault.hpp"

namespace agentgpu::emulator {

std::string_view find_ptx(const void* fat_binary) {
  struct Header {
    uint32_t magic;
    uint16_t version;
    uint16_t header_bytes;
    uint64_t bytes;
  } header{};
  std::memcpy(&header, fat_binary, sizeof header);
  if (header.magic != 0xBA55'ED50) throw Fault("this nvcc makes another kind of fat binary");
  const std::string_view contents(static_cast<const char*>(fat_binary) + header.header_bytes, header.bytes);
  const size_t version = contents.find("\n.version ");
  if (version == std::string_view::npos)
    throw Fault("a fat binary has no PTX, or was made without --no-compress");
  const std::string_view ptx = contents.substr(contents.find_last_not_of('\n', version) + 1);
  return ptx.substr(0, ptx.find('\0'));
}

void Kernels::add(const void* stub, const void* fat_binary, std::string_view name) {
  linked_[stub] = {fat_binary, name};
}

void Kernels::replace_with(std::string ptx) {
  replacement_ = parse(std::move(ptx));
  if (replacement_->entries.empty()) throw Fault("that PTX has no kernel");
}

Program& Kernels::program_of(const void* stub) {
  if (const auto known = programs_.find(stub); known != programs_.end()) return known->second;
  const auto linked = linked_.find(stub);
  if (linked == linked_.end()) throw Fault("a launch of something that is no kernel");
  const Module& module = module_of(linked->second);
  const Entry* const entry = module.find(linked->second.name);
  if (entry == nullptr) throw Fault("the PTX has no kernel {}", linked->second.name);
  return programs_.try_emplace(stub, module, *entry).first->second;
}

const Module& Kernels::module_of(const Linked& kernel) {
  if (replacement_) return *replacement_;
  if (!modules_.contains(kernel.fat_binary))
    modules_.emplace(kernel.fat_binary, parse(std::string(find_ptx(kernel.fat_binary))));
  return modules_.at(kernel.fat_binary);
}

}  // namespace agentgpu::emulator
