#include "ctl/runs/private_file.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include "ctl/commands.hpp"

namespace agentgpu::ctl::runs {

PrivateFile::PrivateFile(std::string path) : path_(std::move(path)) {
  constexpr int kFlags = O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
  constexpr mode_t kPrivate = 0600;
  file_ = shm::Descriptor(::open(path_.c_str(), kFlags | O_CREAT | O_EXCL, kPrivate));
  is_unused_ = file_.get() >= 0;
  if (is_unused_) return;
  if (errno != EEXIST) shm::checked(-1, "cannot create " + path_);
  if (!path_.ends_with(".html"))
    throw UsageError(fmt::format("--report would replace {}, whose name does not end in .html", path_));

  file_ = shm::Descriptor(::open(path_.c_str(), kFlags));
  if (file_.get() < 0 && errno != ELOOP) shm::checked(-1, "cannot open " + path_);
  struct stat found {};
  if (file_.get() < 0 || ::fstat(file_.get(), &found) < 0 || !S_ISREG(found.st_mode) || found.st_nlink > 1 ||
      found.st_uid != ::geteuid()) {
    throw std::runtime_error(fmt::format("{} is a link, or no plain file of yours; name another", path_));
  }
  shm::checked(::fchmod(file_.get(), kPrivate), "cannot protect " + path_);
}

PrivateFile::~PrivateFile() {
  if (is_unused_) ::unlink(path_.c_str());
}

void PrivateFile::write(std::string_view text) {
  const std::string what = "cannot write " + path_;
  shm::checked(::ftruncate(file_.get(), 0), what);
  while (!text.empty())
    text.remove_prefix(shm::checked(::write(file_.get(), text.data(), text.size()), what));
  is_unused_ = false;
}

}  // namespace agentgpu::ctl::runs
