// Appends blocks to the journal's newest file. After it has thrown, it must not be used again.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "journal/disk.hpp"
#include "journal/format.hpp"
#include "journal/reader.hpp"

namespace agentgpu::journal {

struct SyncedFile {
  std::string name;
  uint64_t bytes;
};

class Writer {
 public:
  // Goes on where `reader`, which has read everything, ended: cuts a torn tail, and makes sure that all
  // that it read is on disk. If it found no file, `begin_file` must come first.
  Writer(Disk& disk, const Reader& reader);

  // A block is kBlockHeaderBytes for the writer to fill, and then a body of 1 to kBodyBytesMax bytes.
  // One is in flight at a time. It stays put until `finish` has returned true, or the writer has gone.
  void start(std::span<char> block);
  // Whether the block is on disk, after waiting up to `wait_ns`; without end if that is negative.
  bool finish(int64_t wait_ns);

  // Both at once, which is quicker.
  void commit(std::span<char> block);

  // None of the following while a block is in flight.

  // Leaves a mark that the last block was whole, so that damage to it can't pass for a torn write.
  // It does not sync, and does nothing if the mark is there.
  void mark_end();

  // Starts the next file with this block. When it returns, both are on disk.
  void begin_file(std::span<char> block);
  void remove_older_files();

  // Oldest first. At any time.
  [[nodiscard]] const std::vector<SyncedFile>& files() const { return files_; }
  [[nodiscard]] uint64_t last_sequence() const { return sequence_ - 1; }  // That is on disk.

 private:
  void raise_version(const FileHeader& header, std::string_view contents);
  void count_block(uint64_t bytes);
  std::string_view seal(std::span<char> block) const;

  Disk& disk_;
  std::vector<SyncedFile> files_;
  std::unique_ptr<File> file_;
  uint64_t generation_ = 0;
  uint64_t salt_ = 0;
  uint64_t sequence_ = 1;  // Of the next block to finish.
  uint64_t bytes_in_flight_ = 0;
  bool is_marked_ = false;
};

}  // namespace agentgpu::journal
