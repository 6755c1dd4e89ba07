#include "shm/mapping.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <boost/interprocess/mapped_region.hpp>
#include <stdexcept>

namespace agentgpu::shm {
namespace {

namespace ipc = boost::interprocess;

constexpr size_t kHugePageBytes = 2 << 20;

// What Boost.Interprocess needs to map a descriptor that has no path.
struct Mappable {
  int fd;
  [[nodiscard]] ipc::mapping_handle_t get_mapping_handle() const { return {fd, false}; }
};

}  // namespace

Descriptor create_memfd(const char* name, size_t bytes) {
  Descriptor memfd(checked(::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), "cannot create a memfd"));
  checked(::ftruncate(memfd.get(), static_cast<off_t>(bytes)), "cannot size a memfd");
  checked(::fcntl(memfd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW), "cannot seal a memfd");
  return memfd;
}

void seal_writes(const Descriptor& memfd) {
  checked(::fcntl(memfd.get(), F_ADD_SEALS, F_SEAL_FUTURE_WRITE | F_SEAL_SEAL), "cannot seal a memfd");
}

std::shared_ptr<void> map_file(const Descriptor& file, size_t bytes, Access access, size_t offset) {
  struct stat facts {};
  checked(::fstat(file.get(), &facts), "cannot map shared memory");
  if (static_cast<size_t>(facts.st_size) < offset + bytes)
    throw std::runtime_error("shared memory is too short");
  const auto mode = access == Access::kReadOnly ? ipc::read_only : ipc::read_write;
  const auto region = std::make_shared<ipc::mapped_region>(Mappable{file.get()}, mode, offset, bytes);
  return {region, region->get_address()};
}

size_t reserved_bytes(size_t bytes) { return bytes + (bytes >= kHugePageBytes ? kHugePageBytes : 0); }

std::shared_ptr<void> map_private(size_t bytes) {
  const size_t reserved = reserved_bytes(bytes);
  void* const start =
      ::mmap(nullptr, reserved, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) checked(-1, "cannot reserve " + std::to_string(bytes) + " bytes of address space");
  void* aligned = start;
  if (reserved > bytes) {
    size_t space = reserved;
    std::align(kHugePageBytes, bytes, aligned, space);
    ::madvise(aligned, bytes, MADV_HUGEPAGE);  // Only a hint: small pages work too.
  }
  return {aligned, [start, reserved](void*) { ::munmap(start, reserved); }};
}

}  // namespace agentgpu::shm
