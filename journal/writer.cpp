#include "journal/writer.hpp"

#include <cstring>
#include <stdexcept>
#include <utility>

#include "shm/assert.hpp"

namespace agentgpu::journal {
namespace {

void require(bool condition, const char* otherwise) {
  if (!condition) throw std::logic_error(otherwise);
}

}  // namespace

Writer::Writer(Disk& disk, const Reader& reader) : disk_(disk) {
  if (reader.is_empty()) return;
  require(reader.current_ == reader.files_.size() && !reader.is_damaged_,
          "a journal can go on only once it has been read to its end, without damage");
  for (const auto& file : reader.files_) files_.push_back({file_name(file.generation), file.end});
  generation_ = reader.files_.back().generation;
  salt_ = reader.salt_;
  sequence_ = reader.sequence_;

  if (const auto& newest = reader.files_.back(); newest.header->version != kFormatVersion)
    raise_version(*newest.header, newest.contents.bytes);
  file_ = disk_.open(files_.back().name);
  if (reader.torn_tail_) file_->truncate(reader.torn_tail_->offset);
  // After a failed sync the cache holds the last block as if it were on disk, so a sync alone is not enough.
  // It may also drop those pages at any time, so the copy is checked again.
  const std::string last_block(reader.last_block_);
  const auto header = read_block_header(last_block);
  if (!header || !read_body(*header, last_block))
    throw DiskError(reader.files_.back().path + " changed while it was read");
  file_->commit(files_.back().bytes - last_block.size(), last_block);
  disk_.sync();
}

// In a copy, since a header that is written in place could be torn.
void Writer::raise_version(const FileHeader& header, std::string_view contents) {
  const std::string& name = files_.back().name;
  const auto copy = disk_.create(temporary_name(name));
  copy->write(0, contents);
  copy->commit(0, bytes_of(make_file_header(header.salt, header.first_sequence)));
  disk_.rename(temporary_name(name), name);
}

std::string_view Writer::seal(std::span<char> block) const {
  require(bytes_in_flight_ == 0, "a journal block is already in flight");
  require(block.size() > kBlockHeaderBytes && block.size() <= kBlockHeaderBytes + kBodyBytesMax,
          "a journal block's body must have from 1 byte to 256 MiB");
  const std::string_view bytes(block.data(), block.size());
  const BlockHeader header = make_block_header(salt_, sequence_, bytes.substr(kBlockHeaderBytes));
  std::memcpy(block.data(), &header, sizeof header);
  return bytes;
}

void Writer::start(std::span<char> block) {
  require(file_ != nullptr, "the journal has no file yet");
  file_->start_commit(files_.back().bytes, seal(block));
  bytes_in_flight_ = block.size();
}

bool Writer::finish(int64_t wait_ns) {
  if (bytes_in_flight_ == 0) return true;
  if (!file_->finish_commit(wait_ns)) return false;
  count_block(std::exchange(bytes_in_flight_, 0));
  return true;
}

void Writer::commit(std::span<char> block) {
  require(file_ != nullptr, "the journal has no file yet");
  file_->commit(files_.back().bytes, seal(block));
  count_block(block.size());
}

void Writer::count_block(uint64_t bytes) {
  AGENTGPU_ASSERT(bytes > kBlockHeaderBytes && bytes_in_flight_ == 0);
  disk_.require_in_place();
  files_.back().bytes += bytes;
  ++sequence_;
  is_marked_ = false;
}

void Writer::mark_end() {
  require(bytes_in_flight_ == 0, "a journal block is in flight");
  if (is_marked_ || !file_) return;
  file_->write(files_.back().bytes, bytes_of(make_block_header(salt_, sequence_, {})));
  is_marked_ = true;
}

void Writer::begin_file(std::span<char> block) {
  salt_ = disk_.random();
  const std::string_view sealed = seal(block);
  const std::string name = file_name(++generation_);
  file_ = disk_.create(temporary_name(name));
  file_->write(0, bytes_of(make_file_header(salt_, sequence_)));
  file_->commit(kFileHeaderBytes, sealed);
  disk_.rename(temporary_name(name), name);
  disk_.sync();

  file_ = disk_.open(name);  // So that an error gives this name.
  files_.push_back({name, kFileHeaderBytes + block.size()});
  ++sequence_;
  is_marked_ = false;
}

void Writer::remove_older_files() {
  AGENTGPU_ASSERT(!files_.empty() && files_.back().name == file_name(generation_));
  // One at a time, so that no crash leaves a gap between files.
  while (files_.size() > 1) {
    disk_.remove(files_.front().name);
    disk_.sync();
    files_.erase(files_.begin());
  }
}

}  // namespace agentgpu::journal
