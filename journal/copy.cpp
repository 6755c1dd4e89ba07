#include "journal/copy.hpp"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "journal/file.hpp"
#include "journal/format.hpp"
#include "journal/reader.hpp"

namespace agentgpu::journal {
namespace {

constexpr uint64_t kChunkBytes = 1 << 20;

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
std::string marker_name() { return unfinished_name("unfinished"); }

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

void copy_plain_file(const Source& file, Disk& to) {
  const auto copy = to.create(file.name);
  std::string chunk(kChunkBytes, '\0');
  for (uint64_t done = 0; done < file.bytes;) {
    const ssize_t got = TEMP_FAILURE_RETRY(
        ::pread(file.descriptor, chunk.data(), std::min(kChunkBytes, file.bytes - done), done));
    if (got < 0) fail("read", file.name, errno);
    if (got == 0) throw DiskError(fmt::format("{} should have {} bytes", file.name, file.bytes));
    const std::string_view bytes(chunk.data(), got);
    done + got < file.bytes ? copy->write(done, bytes) : copy->commit(done, bytes);
    done += got;
  }
}

std::unique_ptr<Disk> begin_copy(const std::string& path) {
  auto copy = open_folder(path, Use::kOwn);
  if (const auto names = copy->list(); !names.empty() && names != std::vector{marker_name()})
    throw std::runtime_error(fmt::format("{} is not empty", copy->path()));
  copy->create(marker_name());
  copy->sync();
  return copy;
}

void finish_copy(Disk& copy) {
  copy.sync();
  copy.remove(marker_name());
  copy.sync();
}

void refuse_unfinished_copy(Disk& folder) {
  const std::vector<std::string> names = folder.list();
  const auto is_unfinished = [](const std::string& name) { return name.starts_with(kUnfinishedCopy); };
  if (std::ranges::any_of(names, is_unfinished))
    throw std::runtime_error(
        fmt::format("{} holds a salvage or a backup that was interrupted", folder.path()));
}

}  // namespace agentgpu::journal
