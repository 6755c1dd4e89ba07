// The bytes of a file, a chunk at a time, unpacked if they are gzip.
#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

struct z_stream_s;  // NOLINT(readability-identifier-naming): zlib's.

namespace agentgpu::ctl::trace {

inline constexpr std::string_view kStandardInput = "-";

// The file is intact, but is not a trace. In a folder it is skipped.
struct NotATrace : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Only the cause. Whoever reads the file adds its name and the place.
struct BadRecord : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Input {
 public:
  // `on_read` hears how many more bytes came from the file itself.
  Input(const std::string& path, std::function<void(size_t)> on_read);

  [[nodiscard]] const std::string& name() const { return name_; }
  // At first the file's head, less a byte order mark. Empty at the end.
  [[nodiscard]] std::string_view chunk() const { return chunk_; }
  std::string_view advance();

  // "NAME:LINE:COLUMN" of a byte of the chunk.
  [[nodiscard]] std::string place(size_t offset) const;

  // Input that holds no records, or nothing but the same one, is cut off.
  void count_record();

 private:
  struct Position {
    void pass(std::string_view text);
    uint64_t line = 1;
    uint64_t column = 1;
  };

  [[noreturn]] void fail(std::string_view cause) const;
  std::string_view read();
  std::string_view unpack();

  std::string name_;
  std::function<void(size_t)> on_read_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  std::unique_ptr<char[]> read_buffer_;

  std::shared_ptr<z_stream_s> gzip_;  // Null for a plain file.
  std::unique_ptr<char[]> unpack_buffer_;
  bool is_in_member_ = true;

  std::string_view chunk_;
  Position position_;  // Of the chunk's start.
  uint64_t read_bytes_ = 0;
  uint64_t passed_bytes_ = 0;
  uint64_t last_record_at_ = 0;
  uint64_t records_ = 0;
};

}  // namespace agentgpu::ctl::trace
