// A file that only its user can read. It is opened before root becomes another user, and written after.
#pragma once

#include <string>
#include <string_view>

#include "shm/descriptor.hpp"

namespace agentgpu::ctl::runs {

class PrivateFile {
 public:
  // Throws for a link, another user's file, and one that is there and not named *.html.
  explicit PrivateFile(std::string path);
  PrivateFile(const PrivateFile&) = delete;
  PrivateFile& operator=(const PrivateFile&) = delete;
  // Without a write, a file that was there keeps its contents, and a new one is removed.
  ~PrivateFile();

  [[nodiscard]] const std::string& path() const { return path_; }
  void write(std::string_view text);

 private:
  std::string path_;
  shm::Descriptor file_;
  bool is_unused_ = false;
};

}  // namespace agentgpu::ctl::runs
