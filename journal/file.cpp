#include "journal/file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <liburing.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>

namespace agentgpu::journal {
namespace {

// Its `start_commit` blocks until the commit has finished.
class PlainFile : public File {
 public:
  PlainFile(shm::Descriptor descriptor, std::string path)
      : descriptor_(std::move(descriptor)), path_(std::move(path)) {}

  void write(uint64_t offset, std::string_view bytes) final {
    while (!bytes.empty()) {
      const ssize_t written = TEMP_FAILURE_RETRY(
          pwrite(descriptor_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset)));
      if (written <= 0) fail("write", path_, written < 0 ? errno : EIO);
      offset += written;
      bytes.remove_prefix(written);
    }
  }

  void truncate(uint64_t bytes) final {
    if (TEMP_FAILURE_RETRY(ftruncate(descriptor_.get(), static_cast<off_t>(bytes))) < 0)
      fail("truncate", path_, errno);
  }

  void start_commit(uint64_t offset, std::string_view bytes) override {
    write(offset, bytes);
    if (TEMP_FAILURE_RETRY(fdatasync(descriptor_.get())) < 0) fail("sync", path_, errno);
  }

  bool finish_commit(int64_t /*wait_ns*/) override { return true; }

 protected:
  shm::Descriptor descriptor_;
  std::string path_;
};

// A commit is a write linked to an fdatasync. RWF_DSYNC would cover only the bytes of that write.
class UringFile final : public PlainFile {
 public:
  UringFile(shm::Descriptor descriptor, std::string path)
      : PlainFile(std::move(descriptor), std::move(path)) {
    if (const int result = io_uring_queue_init(kSteps, &ring_, 0); result < 0)
      fail("set up io_uring for", path_, -result);
  }
  UringFile(const UringFile&) = delete;
  UringFile& operator=(const UringFile&) = delete;
  ~UringFile() override {
    while (is_in_flight() && wait(-1) == 0) continue;
    io_uring_queue_exit(&ring_);
  }

  void start_commit(uint64_t offset, std::string_view bytes) override {
    offset_ = offset;
    bytes_ = bytes;
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    io_uring_prep_write(entry, descriptor_.get(), bytes.data(), static_cast<unsigned>(bytes.size()), offset);
    io_uring_sqe_set_data64(entry, kWrite);
    // A file system that could write at once would copy the bytes on the caller's time.
    io_uring_sqe_set_flags(entry, IOSQE_IO_LINK | IOSQE_ASYNC);
    entry = io_uring_get_sqe(&ring_);
    io_uring_prep_fsync(entry, descriptor_.get(), IORING_FSYNC_DATASYNC);
    io_uring_sqe_set_data64(entry, kSync);

    const int result = io_uring_submit(&ring_);
    submitted_ = std::max(result, 0);
    if (submitted_ != kSteps) fail("start a write to", path_, result < 0 ? -result : EAGAIN);
  }

  bool finish_commit(int64_t wait_ns) override {
    for (bool may_wait = wait_ns != 0; is_in_flight(); may_wait = wait_ns < 0) {
      if (!may_wait) return false;
      if (const int error = wait(wait_ns)) fail("wait for a write to", path_, error);
    }
    if (submitted_ != 0) check_results();
    return true;
  }

  // With nothing to do meanwhile, handing it to io_uring's worker would only add two wake-ups.
  void commit(uint64_t offset, std::string_view bytes) override { PlainFile::start_commit(offset, bytes); }

 private:
  enum Step : unsigned { kWrite, kSync, kSteps };

  // Needs no system call.
  [[nodiscard]] bool is_in_flight() const { return io_uring_cq_ready(&ring_) < submitted_; }

  // May end early. Returns an errno, or 0.
  int wait(int64_t wait_ns) {
    __kernel_timespec timeout{wait_ns / 1'000'000'000, wait_ns % 1'000'000'000};
    io_uring_cqe* done = nullptr;
    const int error =
        -io_uring_wait_cqes(&ring_, &done, submitted_, wait_ns < 0 ? nullptr : &timeout, nullptr);
    return error == ETIME || error == EINTR ? 0 : error;
  }

  void check_results() {
    int results[kSteps] = {};
    io_uring_cqe* done[kSteps];
    const unsigned count = io_uring_peek_batch_cqe(&ring_, done, std::exchange(submitted_, 0));
    for (unsigned i = 0; i < count; ++i) results[done[i]->user_data] = done[i]->res;
    io_uring_cq_advance(&ring_, count);

    if (results[kWrite] < 0 && results[kWrite] != -EINTR) fail("write", path_, -results[kWrite]);
    const size_t written = std::max(results[kWrite], 0);
    // A short write cancels the sync. Writing the rest either finishes it or gives the cause.
    if (written < bytes_.size() || results[kSync] == -EINTR)
      return PlainFile::start_commit(offset_ + written, bytes_.substr(written));
    if (results[kSync] < 0) fail("sync", path_, -results[kSync]);
  }

  io_uring ring_{};
  unsigned submitted_ = 0;
  uint64_t offset_ = 0;
  std::string_view bytes_;
};

}  // namespace

void fail(std::string_view verb, std::string_view path, int error) {
  throw DiskError(fmt::format("cannot {} {}: {}", verb, path, std::generic_category().message(error)));
}

// It doesn't ask for timestamps: Linux would then give the next write a fine-grained one, which its sync
// would have to write too.
void require_in_place(int descriptor, const std::string& path) {
  struct statx written {};
  struct statx named {};
  if (statx(descriptor, "", AT_EMPTY_PATH, STATX_INO, &written) < 0) fail("check", path, errno);
  const bool is_found = statx(AT_FDCWD, path.c_str(), 0, STATX_INO, &named) == 0;
  if (!is_found && errno != ENOENT && errno != ENOTDIR) fail("check", path, errno);
  if (!is_found || named.stx_ino != written.stx_ino)
    throw DiskError(path + " was removed, moved or replaced while it was in use");
}

bool is_uring_allowed() {
  io_uring ring{};
  if (io_uring_queue_init(1, &ring, 0) < 0) return false;
  // Without this, a timed wait would put completions of its own among ours.
  const bool has_timed_waits = (ring.features & IORING_FEAT_EXT_ARG) != 0;
  io_uring_queue_exit(&ring);
  return has_timed_waits;
}

std::unique_ptr<File> make_uring_file(shm::Descriptor descriptor, std::string path) {
  return std::make_unique<UringFile>(std::move(descriptor), std::move(path));
}

std::unique_ptr<File> make_plain_file(shm::Descriptor descriptor, std::string path) {
  return std::make_unique<PlainFile>(std::move(descriptor), std::move(path));
}

Disk::Contents map_contents(int descriptor, uint64_t bytes, std::string_view path) {
  if (bytes == 0) return {};
  void* start = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor, 0);
  if (start == MAP_FAILED) fail("map", path, errno);
  const std::shared_ptr<void> owner(start, [bytes](void* mapped) { munmap(mapped, bytes); });
  // EFAULT stands for the SIGBUS that a page would give if it were read later. EINVAL: Linux before 5.14.
  if (madvise(start, bytes, MADV_POPULATE_READ) < 0 && errno != EINVAL)
    fail("read", path, errno == EFAULT ? EIO : errno);
  return {{static_cast<const char*>(start), bytes}, owner};
}

}  // namespace agentgpu::journal
