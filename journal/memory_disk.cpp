#include "journal/memory_disk.hpp"

#include <algorithm>
#include <map>

namespace agentgpu::journal {
namespace {

class MemoryFile final : public File {
 public:
  explicit MemoryFile(std::shared_ptr<std::string> bytes) : bytes_(std::move(bytes)) {}

  void write(uint64_t offset, std::string_view bytes) override {
    bytes_->resize(std::max(bytes_->size(), offset + bytes.size()));
    bytes_->replace(offset, bytes.size(), bytes);
  }
  void truncate(uint64_t bytes) override { bytes_->resize(bytes); }
  void start_commit(uint64_t offset, std::string_view bytes) override { write(offset, bytes); }
  bool finish_commit(int64_t /*wait_ns*/) override { return true; }

 private:
  std::shared_ptr<std::string> bytes_;
};

class MemoryDisk final : public Disk {
 public:
  [[nodiscard]] std::string path() const override { return "memory"; }
  [[nodiscard]] std::string_view io_name() const override { return "plain"; }

  std::vector<std::string> list() override {
    std::vector<std::string> names;
    names.reserve(files_.size());
    for (const auto& file : files_) names.push_back(file.first);
    return names;
  }
  Contents read(const std::string& name) override {
    const auto copy = std::make_shared<const std::string>(*files_.at(name));
    return {*copy, copy};
  }
  std::unique_ptr<File> open(const std::string& name) override {
    return std::make_unique<MemoryFile>(files_.at(name));
  }

  std::unique_ptr<File> create(const std::string& name) override {
    files_[name] = std::make_shared<std::string>();
    return open(name);
  }
  void rename(const std::string& from, const std::string& to) override {
    files_[to] = files_.at(from);
    remove(from);
  }
  void remove(const std::string& name) override { files_.erase(name); }
  void sync() override {}

 private:
  std::map<std::string, std::shared_ptr<std::string>> files_;
};

}  // namespace

std::unique_ptr<Disk> make_memory_disk() { return std::make_unique<MemoryDisk>(); }

}  // namespace agentgpu::journal
