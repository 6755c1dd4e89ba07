#include "tests/emulator/runtime/device.hpp"

#include <algorithm>
#include <cstring>

#include "tests/emulator/fault.hpp"

namespace agentgpu::emulator {
namespace {

constexpr uint64_t kAllocationAlignment = 256;

}  // namespace

std::optional<uint64_t> Device::allocate(uint64_t bytes) {
  if (bytes > free_bytes()) return std::nullopt;
  allocated_bytes_ += bytes;
  ++allocations_;
  return machine.memory.add(std::make_unique<Region>(Region::Kind::kDevice, bytes, kAllocationAlignment));
}

void Device::free(uint64_t address) {
  const Region* const region = machine.memory.find(address);
  if (region == nullptr || region->kind != Region::Kind::kDevice || position_of(address) != region->begin)
    throw Fault("{:#x} was not allocated, or is already free", address);
  allocated_bytes_ -= region->end - region->begin;
  --allocations_;
  machine.memory.remove(address);
}

std::span<std::byte> Device::device_bytes(uint64_t address, uint64_t bytes) {
  const Region* const region = machine.memory.find(address);
  if (region == nullptr || region->kind != Region::Kind::kDevice ||
      !region->contains(position_of(address), bytes))
    throw Fault("{} bytes at {:#x} are not all device memory", bytes, address);
  return {region->at(position_of(address)), bytes};
}

void Device::fill(uint64_t address, std::byte value, uint64_t bytes) {
  const std::span to = device_bytes(address, bytes);
  WrittenBytes& written = machine.memory.find(address)->written;
  // New memory holds zeros already, and most of a large table is never touched.
  if (value != std::byte{0} || !written.is_empty()) std::ranges::fill(to, value);
  written.add_range(position_of(address), bytes);
}

void Device::upload(uint64_t address, std::span<const std::byte> from) {
  std::ranges::copy(from, device_bytes(address, from.size()).begin());
  machine.memory.find(address)->written.add_range(position_of(address), from.size());
}

void Device::download(std::span<std::byte> to, uint64_t address) {
  std::ranges::copy(device_bytes(address, to.size()), to.begin());
}

void Device::register_host(std::span<std::byte> host) {
  const auto after = registrations_.lower_bound(host.data() + host.size());
  if (after != registrations_.begin()) {
    const Region& before = *machine.memory.find(std::prev(after)->second);
    if (std::greater()(before.at(before.end), host.data()))
      throw Fault("some of that memory is registered already");
  }
  registrations_[host.data()] = machine.memory.add(std::make_unique<Region>(host));
}

void Device::unregister_host(std::byte* host) {
  machine.memory.remove(address_of_host(host));
  registrations_.erase(host);
  load_word(host, 1);  // Crashes if it was unmapped first, while a GPU could still have written to it.
}

uint64_t Device::address_of_host(std::byte* host) const {
  const auto found = registrations_.find(host);
  if (found == registrations_.end()) throw Fault("that memory is not registered");
  return found->second;
}

void Device::remove_stream(const Stream& stream) {
  streams_.remove_if([&](const Stream& other) { return &other == &stream; });
}

uint64_t Device::add_condition() {
  conditions_.push_back(false);
  return conditions_.size() - 1;
}

uint64_t Device::add_workspace() {
  constexpr uint64_t kBytes = 8;
  const uint64_t address = allocate(kBytes).value();
  fill(address, std::byte{0}, kBytes);
  return address;
}

void Device::run(uint64_t instructions) {
  for (Stream& stream : streams_) {
    machine.call = [&](std::string_view name, std::span<const uint64_t> values) {
      return call(stream, name, values);
    };
    const uint64_t end = machine.instructions + instructions;
    while (stream.is_busy() && machine.instructions < end) {
      stream.grid.is_running() ? stream.grid.run(end - machine.instructions) : start_next(stream);
    }
  }
}

bool Device::is_busy() const { return std::ranges::any_of(streams_, &Stream::is_busy); }

void Device::start_next(Stream& stream) {
  const Node node = std::move(stream.queue.front());
  stream.queue.pop_front();
  if (node.choices == nullptr)
    return stream.grid.start(node.launch, schedule ? *schedule : Schedule(machine.random_below(kSchedules)));
  const Graph& chosen = node.choices->at(conditions_.at(node.condition) ? 0 : 1);
  stream.queue.insert(stream.queue.begin(), chosen.begin(), chosen.end());
}

// A graph that a kernel launches runs after the kernel's own, which either mode of launching allows.
uint64_t Device::call(Stream& stream, std::string_view name, std::span<const uint64_t> arguments) {
  if (name == "cudaGraphSetConditional") {
    conditions_.at(arguments[0]) = static_cast<uint32_t>(arguments[1]) != 0;
  } else if (name == "cudaGraphLaunch") {
    const Graph& graph = *std::bit_cast<const Graph*>(arguments[0]);
    stream.queue.insert(stream.queue.end(), graph.begin(), graph.end());
  } else {
    throw Fault("unknown function `{}`", name);
  }
  return 0;
}

void Device::reset() {
  streams_.clear();
  machine.host_stores.discard();
  machine.memory.clear();
  registrations_.clear();
  allocated_bytes_ = allocations_ = 0;
}

}  // namespace agentgpu::emulator
