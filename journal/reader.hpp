// Reads the blocks of a journal's files in order, and checks them. It changes no file.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "journal/disk.hpp"
#include "journal/format.hpp"
#include "journal/verdict.hpp"

namespace agentgpu::journal {

// Something that was once on disk is wrong or missing. What() is "FOLDER/FILE, offset N: cause".
class Damage : public std::runtime_error {
 public:
  Damage(const std::string& path, uint64_t offset, std::string_view cause);
};

struct Block {
  std::string_view body;  // Valid for the reader's life.
  std::string_view path;  // Of its file; likewise.
  uint64_t offset;        // Of its header.
};

// Bytes at the journal's end that are no whole block. A write that did not finish leaves them, but so does a
// file that has lost its end.
struct TornTail {
  std::string path;
  uint64_t offset;
  uint64_t bytes;
};

class Reader {
 public:
  // Without `on_damage`, damage is thrown. With it, it is reported and the intact blocks beyond it follow.
  // A format that is newer than this code is a std::runtime_error either way.
  explicit Reader(Disk& disk, std::function<void(const Damage&)> on_damage = {});

  // Whether the folder has no journal file.
  [[nodiscard]] bool is_empty() const;
  // Of all its files.
  [[nodiscard]] uint64_t bytes() const;

  std::optional<Block> next();

  // Once `next` has given nothing.
  [[nodiscard]] std::optional<TornTail> torn_tail() const;
  [[nodiscard]] uint64_t last_sequence() const { return sequence_ == 0 ? 0 : sequence_ - 1; }

 private:
  friend class Writer;

  struct MappedFile {
    uint64_t generation;
    std::string path;
    Disk::Contents contents;
    std::optional<FileHeader> header;  // None if it is damaged.
    uint64_t end = kFileHeaderBytes;   // Of the blocks read so far.
  };

  struct Position {
    uint64_t offset;
    uint64_t sequence;
  };

  void enter_file();
  std::optional<Block> take_block();
  void resolve_stop();
  [[nodiscard]] std::optional<BlockHeader> expected_header() const;
  [[nodiscard]] std::optional<Position> find_later_header() const;
  [[nodiscard]] Stop stop() const;
  [[nodiscard]] Beyond next_file() const;
  [[nodiscard]] std::string describe_damage(Beyond beyond) const;
  void report(uint64_t offset, std::string_view cause);

  std::function<void(const Damage&)> on_damage_;
  std::vector<MappedFile> files_;
  size_t current_ = 0;
  uint64_t salt_ = 0;
  uint64_t sequence_ = 0;        // Of the next block.
  std::string_view rest_;        // Of the current file.
  std::string_view last_block_;  // With its header.
  std::optional<TornTail> torn_tail_;
  bool is_in_file_ = false;
  bool is_damaged_ = false;
};

}  // namespace agentgpu::journal
