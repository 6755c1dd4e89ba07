#include "journal/copy.hpp"

#include <fmt/core.h>
#include <sys/stat.h>

#include <cerrno>

#include "journal/file.hpp"
#include "journal/format.hpp"
#include "journal/reader.hpp"

namespace agentgpu::journal {
namespace {

Disk::Contents read_source(const Source& source) {
  if (!generation_of(source.name)) throw DiskError("a file to be copied does not have a journal file's name");
  struct stat status {};
  if (fstat(source.descriptor, &status) < 0) fail("read", source.name, errno);
  if (static_cast<uint64_t>(status.st_size) < source.bytes)
    throw Damage(source.name, status.st_size, fmt::format("the file should have {} bytes", source.bytes));
  return map_contents(source.descriptor, source.bytes, source.name);
}

// Checks that the bytes are whole blocks, and returns the mark that belongs after them.
BlockHeader check_blocks(const std::string& name, std::string_view bytes) {
  const auto file = read_file_header(bytes);
  if (!file) throw Damage(name, 0, "the file's header is damaged");
  uint64_t sequence = file->first_sequence;
  for (std::string_view rest = bytes.substr(kFileHeaderBytes); !rest.empty(); ++sequence) {
    const auto header = read_block_header(rest);
    if (!header || header->sequence != sequence || !read_body(*header, rest))
      throw Damage(name, bytes.size() - rest.size(), fmt::format("block {} is damaged", sequence));
    rest.remove_prefix(kBlockHeaderBytes + header->body_bytes);
  }
  return make_block_header(file->salt, sequence, {});
}

std::string unfinished_name(std::string_view name) { return fmt::format("{}{}", kUnfinishedCopy, name); }

}  // namespace

void copy_files(std::span<const Source> files, Disk& to) {
  for (const Source& source : files) {
    const Disk::Contents contents = read_source(source);
    const BlockHeader mark = check_blocks(source.name, contents.bytes);
    const auto copy = to.create(unfinished_name(source.name));
    copy->write(0, contents.bytes);
    copy->commit(source.bytes, bytes_of(mark));
  }
  // An older file alone would pass for the whole journal. A newer one shows whether it needs the older.
  for (; !files.empty(); files = files.first(files.size() - 1)) {
    to.rename(unfinished_name(files.back().name), files.back().name);
    to.sync();
  }
}

}  // namespace agentgpu::journal
