#include "journal/reader.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "shm/assert.hpp"

namespace agentgpu::journal {
namespace {

// For a file that has lost its header. A body may hold what looks like blocks of another salt, but those
// show only where a true block is broken, so the salt that covers the most bytes is taken.
uint64_t guess_salt(std::string_view bytes) {
  std::map<uint64_t, uint64_t> bytes_by_salt = {{0, 0}};
  while (!bytes.empty()) {
    const auto header = read_block_header(bytes);
    const bool is_block = header && read_body(*header, bytes);
    const uint64_t step = is_block ? kBlockHeaderBytes + header->body_bytes : 1;
    if (is_block) bytes_by_salt[header->salt] += step;
    bytes.remove_prefix(step);
  }
  return std::ranges::max_element(bytes_by_salt, {}, [](const auto& entry) { return entry.second; })->first;
}

}  // namespace

Damage::Damage(const std::string& path, uint64_t offset, std::string_view cause)
    : std::runtime_error(fmt::format("{}, offset {}: {}", path, offset, cause)) {}

Reader::Reader(Disk& disk, std::function<void(const Damage&)> on_damage) : on_damage_(std::move(on_damage)) {
  std::map<uint64_t, std::string> names;
  for (const std::string& name : disk.list())
    if (const auto generation = generation_of(name)) names.emplace(*generation, name);

  for (const auto& [generation, name] : names) {
    const std::string path = fmt::format("{}/{}", disk.path(), name);
    const Disk::Contents contents = disk.read(name);
    const auto header = read_file_header(contents.bytes);
    if (header && (header->version == 0 || header->version > kFormatVersion))
      throw std::runtime_error(
          fmt::format("{} has journal format version {}; this agentgpu reads up to version {}", path,
                      header->version, kFormatVersion));
    files_.push_back({generation, path, contents, header});
  }
}

bool Reader::is_empty() const { return files_.empty(); }

uint64_t Reader::bytes() const {
  uint64_t sum = 0;
  for (const MappedFile& file : files_) sum += file.contents.bytes.size();
  return sum;
}

std::optional<TornTail> Reader::torn_tail() const { return torn_tail_; }

std::optional<Block> Reader::next() {
  while (current_ < files_.size()) {
    if (!is_in_file_) enter_file();
    if (const auto block = take_block()) return block;
    resolve_stop();
  }
  return {};
}

void Reader::enter_file() {
  MappedFile& file = files_[current_];
  if (!file.header) report(0, "the file's header is damaged");
  file.end = std::min(kFileHeaderBytes, file.contents.bytes.size());
  rest_ = file.contents.bytes.substr(file.end);
  is_in_file_ = true;
  if (file.header) {
    salt_ = file.header->salt;
    sequence_ = file.header->first_sequence;
  } else {
    const auto first = read_block_header(rest_);
    salt_ = first ? first->salt : guess_salt(rest_);
    sequence_ = first ? first->sequence : 0;
  }
}

std::optional<BlockHeader> Reader::expected_header() const {
  const auto header = read_block_header(rest_);
  return header && header->salt == salt_ && header->sequence == sequence_ ? header : std::nullopt;
}

std::optional<Block> Reader::take_block() {
  const auto header = expected_header();
  const auto body = header ? read_body(*header, rest_) : std::nullopt;
  if (!body || body->empty()) return {};

  MappedFile& file = files_[current_];
  const Block block{*body, file.path, file.end};
  last_block_ = rest_.substr(0, kBlockHeaderBytes + body->size());
  rest_.remove_prefix(last_block_.size());
  file.end += last_block_.size();
  AGENTGPU_ASSERT(file.end + rest_.size() == file.contents.bytes.size());
  ++sequence_;
  return block;
}

// Goes on at a later header if there is one, and otherwise with the next file.
void Reader::resolve_stop() {
  MappedFile& file = files_[current_];
  const auto later = find_later_header();
  const Beyond beyond = later ? Beyond::kLaterHeader : next_file();
  const Verdict verdict = judge(stop(), beyond);
  if (verdict == Verdict::kDamage) report(file.end, describe_damage(beyond));
  if (verdict == Verdict::kTornTail) {
    const uint64_t mark_bytes = stop() == Stop::kEndMarkAndBytes ? kBlockHeaderBytes : 0;
    torn_tail_ = TornTail{file.path, file.end + mark_bytes, rest_.size() - mark_bytes};
  }

  if (later) {
    file.end += later->offset;
    rest_.remove_prefix(later->offset);
    sequence_ = later->sequence;
  } else {
    ++current_;
    is_in_file_ = false;
  }
}

// The offset is within `rest_`. The expected header counts too, if it is out of place.
std::optional<Reader::Position> Reader::find_later_header() const {
  for (size_t offset = 0; offset < rest_.size(); ++offset) {
    const void* found = memmem(rest_.data() + offset, rest_.size() - offset, &salt_, sizeof salt_);
    if (found == nullptr) break;
    offset = static_cast<const char*>(found) - rest_.data();
    const auto header = read_block_header(rest_.substr(offset));
    if (header && (offset == 0 ? header->sequence > sequence_ : header->sequence >= sequence_))
      return Position{offset, header->sequence};
  }
  return {};
}

Stop Reader::stop() const {
  if (files_[current_].end <= kFileHeaderBytes) return Stop::kNoFirstBlock;
  if (rest_.empty()) return Stop::kEnd;
  const auto header = expected_header();
  const bool is_mark = header && header->body_bytes == 0;
  if (rest_.size() <= kBlockHeaderBytes) return is_mark ? Stop::kEndMark : Stop::kPartialHeader;
  return is_mark ? Stop::kEndMarkAndBytes : Stop::kBadBlock;
}

Beyond Reader::next_file() const {
  if (current_ + 1 == files_.size()) return Beyond::kNothing;
  // A damaged header says nothing about this file, and is reported in its turn.
  const auto& header = files_[current_ + 1].header;
  return !header || header->first_sequence == sequence_ ? Beyond::kNextFile : Beyond::kOtherFile;
}

std::string Reader::describe_damage(Beyond beyond) const {
  const auto header = expected_header();
  std::string_view fault = "has a damaged header";
  if (rest_.empty() || (header && header->body_bytes == 0))
    fault = "is missing";
  else if (rest_.size() < kBlockHeaderBytes + (header ? header->body_bytes : 0))
    fault = "is cut short";
  else if (header)
    fault = "fails its checksum";

  if (beyond == Beyond::kNothing) return fmt::format("the file's first block {}", fault);
  if (beyond == Beyond::kLaterHeader)
    return fmt::format("block {} {}, and more was written after it", sequence_, fault);
  const MappedFile& next = files_[current_ + 1];
  if (!next.header) return fmt::format("block {} {}", sequence_, fault);
  return fmt::format("block {} {}, and {} begins with block {}", sequence_, fault, file_name(next.generation),
                     next.header->first_sequence);
}

void Reader::report(uint64_t offset, std::string_view cause) {
  is_damaged_ = true;
  if (!on_damage_) throw Damage(files_[current_].path, offset, cause);
  on_damage_(Damage(files_[current_].path, offset, cause));
}

}  // namespace agentgpu::journal
