#include "client/fork.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include <mutex>
#include <unordered_set>

namespace agentgpu::client {
namespace {

// Not a recursive mutex: the child's thread has a new id, and could not unlock one.
std::mutex mutex;
thread_local uint32_t scopes = 0;

void lock() {
  if (scopes++ == 0) mutex.lock();
}

void unlock() {
  if (--scopes == 0) mutex.unlock();
}

// Never destroyed, since a static client may go later.
std::unordered_set<Uninherited::Holding*>* holdings = nullptr;

// Only system calls: the child of a process with threads may do little else.
void release_in_child() {
  const int parents_errno = errno;
  for (Uninherited::Holding* holding : *holdings) {
    holding->descriptor = shm::Descriptor();
    if (holding->segments.empty()) continue;
    // Covered and not unmapped, so that the addresses are still the owner's to unmap.
    const std::span pages = shm::from_page_start(holding->segments.begin(), holding->segments.bytes());
    std::ignore = ::mmap(pages.data(), pages.size(), PROT_NONE,
                         MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }
  ++forks;
  errno = parents_errno;
  unlock();
}

// As the library loads. On first use, it could race with a fork.
const int kWatchError = [] {
  holdings = new std::unordered_set<Uninherited::Holding*>();
  return ::pthread_atfork(lock, unlock, release_in_child);
}();

}  // namespace

NoFork::NoFork() { lock(); }
NoFork::~NoFork() { unlock(); }

Uninherited::Uninherited(const NoFork& /*scope*/, shm::Descriptor descriptor)
    : Uninherited(Holding{std::move(descriptor), {}}) {}

Uninherited::Uninherited(const NoFork& /*scope*/, shm::PerShard<shm::Segment> segments)
    : Uninherited(Holding{{}, std::move(segments)}) {}

Uninherited::Uninherited(Holding holding) : holding_(new Holding(std::move(holding))) {
  if (kWatchError != 0)
    throw std::system_error(kWatchError, std::generic_category(), "cannot watch for forks");
  holdings->insert(holding_.get());
}

void Uninherited::Release::operator()(Holding* holding) const noexcept {
  const NoFork scope;
  holdings->erase(holding);
  delete holding;
}

}  // namespace agentgpu::client
