#include "tests/emulator/machine/memory.hpp"

#include <boost/core/demangle.hpp>

#include "tests/emulator/fault.hpp"

namespace agentgpu::emulator {
namespace {

constexpr uint64_t kHostPageBytes = 4096;

}  // namespace

Region::Region(Kind what, uint64_t bytes, uint64_t alignment, std::string_view variable)
    : kind(what),
      name(variable),
      begin(alignment),
      end(begin + bytes),
      storage(make_zeroed<std::byte>(end)),
      data(&storage[begin]) {}

Region::Region(std::span<std::byte> host)
    : kind(Kind::kHost),
      begin(kHostPageBytes + reinterpret_cast<uintptr_t>(host.data()) % kHostPageBytes),
      end(begin + host.size()),
      data(host.data()) {
  written.add_range(begin, host.size());
}

std::string Region::describe(uint64_t position) const {
  constexpr std::array kKinds{"device memory", "host memory", "shared memory", "parameter"};
  const std::string variable = boost::core::demangle(std::string(name).c_str());
  return fmt::format("byte {} of {} bytes of {}{}{}", static_cast<int64_t>(position - begin), end - begin,
                     kKinds.at(static_cast<size_t>(kind)), name.empty() ? "" : ", ", variable);
}

uint64_t AddressSpace::add(std::unique_ptr<Region> region) {
  if (regions_.size() == kRegionsMax || region->end != position_of(region->end))
    throw Fault("the emulator has no address left for {} bytes", region->end - region->begin);
  const uint64_t address = address_of(regions_.size(), region->begin);
  regions_.push_back(std::move(region));
  return address;
}

void AddressSpace::clear() {
  for (std::unique_ptr<Region>& region : regions_) region.reset();
}

}  // namespace agentgpu::emulator
