// The floor of a restart: one thread checksums a journal's files, and first touches a table's memory.
#include <fcntl.h>
#include <sys/mman.h>

#include <filesystem>

#include "journal/format.hpp"
#include "perf/drivers/driver.hpp"
#include "shm/mapping.hpp"

namespace agentgpu::perf {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kTableBytesMax = size_t{1} << 40;

// They are kept to the end, so that freeing them is not timed.
using Mappings = std::vector<std::shared_ptr<void>>;

struct Contents {
  size_t bytes = 0;
  uint64_t checksum = 0;
};

Contents read_journal(const char* folder, Mappings& mappings) {
  Contents contents;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string path = entry.path();
    if (!journal::generation_of(entry.path().filename().native())) continue;
    const size_t bytes = entry.file_size();
    const shm::Descriptor file(shm::checked(::open(path.c_str(), O_RDONLY | O_CLOEXEC), path));
    void* const start = mappings.emplace_back(shm::map_file(file, bytes, shm::Access::kReadOnly)).get();
    shm::checked(::madvise(start, bytes, MADV_POPULATE_READ), path);
    contents.checksum ^= journal::make_block_header(0, 0, {static_cast<char*>(start), bytes}).body_hash;
    contents.bytes += bytes;
  }
  if (contents.bytes == 0) throw std::runtime_error(fmt::format("{} holds no journal", folder));
  return contents;
}

void first_touch(size_t bytes, int page_advice, Mappings& mappings) {
  if (bytes == 0) return;
  void* const start = mappings.emplace_back(shm::map_private(bytes)).get();
  ::madvise(start, bytes, page_advice);  // bench.py checks which pages it got.
  for (size_t at = 0; at < bytes; at += kPageBytes) static_cast<volatile char*>(start)[at] = 1;
}

void run(Arguments arguments) {
  Mappings mappings;
  const int64_t start_ns = shm::monotonic_ns();
  const Contents contents = read_journal(arguments[0], mappings);
  const int64_t read_ns = shm::monotonic_ns();
  first_touch(parse_number<size_t>(arguments[1], 0, kTableBytesMax), MADV_HUGEPAGE, mappings);
  first_touch(parse_number<size_t>(arguments[2], 0, kTableBytesMax), MADV_NOHUGEPAGE, mappings);
  const int64_t done_ns = shm::monotonic_ns();
  report(fmt::format(R"("done_ns":{},"read_ns":{},"touch_ns":{},"bytes":{},"checksum":{})", done_ns,
                     read_ns - start_ns, done_ns - read_ns, contents.bytes, contents.checksum));
  serve_commands({});
}

}  // namespace
}  // namespace agentgpu::perf

int main(int argc, char** argv) {
  return agentgpu::perf::run_driver({argv, argv + argc}, {"FOLDER", "HUGE_PAGE_BYTES", "SMALL_PAGE_BYTES"},
                                    agentgpu::perf::run);
}
