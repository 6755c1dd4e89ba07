#include "journal/disk.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sched.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <filesystem>
#include <random>
#include <thread>

#include "journal/file.hpp"

namespace agentgpu::journal {
namespace {

namespace fs = std::filesystem;

shm::Descriptor open_directory(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) fail("open the folder", path.native(), errno);
  return shm::Descriptor(descriptor);
}

void sync_directory(const shm::Descriptor& directory, std::string_view path) {
  if (fsync(directory.get()) < 0) fail("sync", path, errno);
}

void make_directories(const fs::path& path) {
  if (access(path.c_str(), F_OK) == 0) return;
  const fs::path parent = path.parent_path();
  make_directories(parent);
  if (mkdir(path.c_str(), 0700) < 0 && errno != EEXIST) fail("create the folder", path.native(), errno);
  sync_directory(open_directory(parent), parent.native());
}

// The caller may be pinned to the engine's core, and a new thread would inherit that.
void run_where_the_process_may() {
  cpu_set_t cpus;
  if (sched_getaffinity(getpid(), sizeof cpus, &cpus) == 0) sched_setaffinity(0, sizeof cpus, &cpus);
}

class Folder final : public Disk {
 public:
  Folder(std::string path, Use use) : path_(std::move(path)), use_(use), directory_(open_directory(path_)) {
    if (use == Use::kRead) return;
    if (flock(directory_.get(), LOCK_EX | LOCK_NB) < 0) {
      if (errno != EWOULDBLOCK) fail("lock", path_, errno);
      throw std::runtime_error(fmt::format("another agentgpud is using {}", path_));
    }
    if (use == Use::kOwnNew && !list().empty())
      throw std::runtime_error(fmt::format("{} is not empty", path_));
    uses_uring_ = is_uring_allowed();
  }

  [[nodiscard]] std::string path() const override { return path_; }
  [[nodiscard]] std::string_view io_name() const override { return uses_uring_ ? "io_uring" : "plain"; }

  void require_in_place() override { journal::require_in_place(written_.get(), written_path_); }

  std::vector<std::string> list() override {
    std::vector<std::string> names;
    std::error_code error;
    for (fs::directory_iterator at(path_, error); at != fs::directory_iterator(); at.increment(error))
      names.push_back(at->path().filename());
    if (error) fail("list", path_, error.value());
    return names;
  }

  Contents read(const std::string& name) override {
    const shm::Descriptor file = open_file(name, O_RDONLY | O_NONBLOCK);
    struct stat status {};
    if (fstat(file.get(), &status) < 0) fail("read", path_of(name), errno);
    if (!S_ISREG(status.st_mode)) throw DiskError(fmt::format("{} is not a regular file", path_of(name)));
    return map_contents(file.get(), status.st_size, path_of(name));
  }

  std::unique_ptr<File> open(const std::string& name) override { return open_to_write(name, 0); }
  std::unique_ptr<File> create(const std::string& name) override {
    return open_to_write(name, O_CREAT | O_TRUNC);
  }

  void rename(const std::string& from, const std::string& to) override {
    require_owner();
    if (renameat(directory_.get(), from.c_str(), directory_.get(), to.c_str()) < 0)
      fail("rename", path_of(from), errno);
  }

  // A large file takes long to free, and that happens at its last close.
  void remove(const std::string& name) override {
    require_owner();
    shm::Descriptor file = open_file(name, O_RDONLY);
    if (unlinkat(directory_.get(), name.c_str(), 0) < 0) fail("remove", path_of(name), errno);
    closer_ = std::jthread([file = std::move(file)]() mutable {
      run_where_the_process_may();
      file = {};
    });
  }

  void sync() override { sync_directory(directory_, path_); }

 private:
  [[nodiscard]] std::string path_of(const std::string& name) const {
    return fmt::format("{}/{}", path_, name);
  }

  void require_owner() const {
    if (use_ == Use::kRead) throw std::logic_error(fmt::format("{} is open only for reading", path_));
  }

  [[nodiscard]] shm::Descriptor open_file(const std::string& name, int flags) const {
    const int descriptor = openat(directory_.get(), name.c_str(), flags | O_CLOEXEC, 0600);
    if (descriptor < 0) fail((flags & O_CREAT) != 0 ? "create" : "open", path_of(name), errno);
    return shm::Descriptor(descriptor);
  }

  std::unique_ptr<File> open_to_write(const std::string& name, int flags) {
    require_owner();
    shm::Descriptor file = open_file(name, O_WRONLY | flags);
    written_ = open_file(name, O_PATH);
    written_path_ = path_of(name);
    return (uses_uring_ ? make_uring_file : make_plain_file)(std::move(file), written_path_);
  }

  std::string path_;
  Use use_;
  shm::Descriptor directory_;
  shm::Descriptor written_;
  std::string written_path_;
  bool uses_uring_ = false;
  std::jthread closer_;
};

}  // namespace

uint64_t Disk::random() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source);
}

std::unique_ptr<Disk> open_folder(const std::string& path, Use use) {
  if (path.empty()) throw std::runtime_error("the folder's path is empty");
  if (use != Use::kRead) make_directories(fs::absolute(path));
  const size_t last = path.find_last_not_of('/');
  return std::make_unique<Folder>(last == std::string::npos ? "/" : path.substr(0, last + 1), use);
}

}  // namespace agentgpu::journal
