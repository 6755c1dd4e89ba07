// The kernels that nvcc has linked into this program. Like a driver, it takes their PTX from the fat
// binaries.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "tests/emulator/machine/program.hpp"

namespace agentgpu::emulator {

// The first PTX in a fat binary that was made with --no-compress. Throws Fault if there is none.
std::string_view find_ptx(const void* fat_binary);

class Kernels {
 public:
  // `stub` is the host's function of the same name, by which a launch knows the kernel.
  void add(const void* stub, const void* fat_binary, std::string_view name);

  // All launches then take their kernels from this.
  void replace_with(std::string ptx);
  [[nodiscard]] bool has_replacement() const { return replacement_.has_value(); }

  // Parses and decodes at the first call.
  Program& program_of(const void* stub);
  [[nodiscard]] const std::map<const void*, Program>& programs() const { return programs_; }

 private:
  struct Linked {
    const void* fat_binary;
    std::string_view name;
  };

  const Module& module_of(const Linked& kernel);

  std::map<const void*, Linked> linked_;
  std::map<const void*, Module> modules_;  // By fat binary.
  std::optional<Module> replacement_;
  std::map<const void*, Program> programs_;
};

}  // namespace agentgpu::emulator
