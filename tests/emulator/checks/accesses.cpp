#include "tests/emulator/checks/accesses.hpp"

#include "tests/emulator/fault.hpp"

namespace agentgpu::emulator {
namespace {

// Null if it is sound over PCIe.
const char* problem_on_host(const Instruction& instruction) {
  if (instruction.op == Op::kAtomic) return "an atomic on host memory";
  if (instruction.scope == Scope::kSystem) return nullptr;
  if (instruction.op == Op::kLoad) return "a cacheable read of host memory";
  return instruction.scope != Scope::kThread ? "a store to host memory whose scope leaves out the host"
                                             : nullptr;
}

[[noreturn]] void refuse(std::string_view problem, const Region& region, uint64_t position) {
  throw Fault("{}: {}", problem, region.describe(position));
}

[[noreturn]] void refuse_race(const Program& program, const Access& earlier, const Observer& by,
                              const Region& region, uint64_t position) {
  const char* const among = earlier.block() != by.block       ? "between blocks"
                            : earlier.actor().warp != by.warp ? "between warps"
                                                              : "within a warp";
  // An access by another kernel that runs beside this one has no place in this program.
  throw Fault("a race {}: {}\nwith an earlier {}:\n{}", among, region.describe(position),
              earlier.writes() ? "write" : "read",
              earlier.pc() < program.code.size() ? program.describe(earlier.pc()) : "");
}

}  // namespace

void check_access(const Program& program, uint32_t pc, const Observer& by, Region& region,
                  uint64_t position) {
  const Instruction& instruction = program.code[pc];
  const uint32_t used = instruction.used_bytes;
  const bool writes = instruction.op != Op::kLoad;
  if (!region.contains(position, instruction.bytes())) refuse("an access out of bounds", region, position);
  if ((position & (instruction.bytes() - 1)) != 0) refuse("a misaligned access", region, position);
  if (region.kind == Region::Kind::kParameter) {
    if (writes) refuse("a write to a parameter", region, position);
    return;
  }
  if (region.kind == Region::Kind::kHost) {
    if (const char* const problem = problem_on_host(instruction)) refuse(problem, region, position);
  }
  if (instruction.op == Op::kStore) {
    region.written.add(position, used);
  } else if (!region.written.covers(position, used)) {
    refuse("a read of uninitialised memory", region, position);
  }

  if (writes && instruction.scope == Scope::kThread && !is_one(by.lanes))
    refuse("a race within a warp, whose lanes write to one place", region, position);
  for (uint32_t bytes = used << position % 8, half = 0; bytes != 0; bytes >>= 8, half += 8) {
    if (const Access* const earlier = region.history.add(position + half, by, pc, static_cast<uint8_t>(bytes),
                                                         writes, instruction.scope))
      refuse_race(program, *earlier, by, region, position + half);
  }
}

}  // namespace agentgpu::emulator
