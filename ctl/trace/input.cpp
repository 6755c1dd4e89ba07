#include "ctl/trace/input.hpp"

#include <fmt/core.h>
#define ZLIB_CONST
#include <zlib.h>

#include <cerrno>
#include <new>
#include <system_error>

#include "ctl/output/text.hpp"
#include "ctl/trace/limits.hpp"

namespace agentgpu::ctl::trace {
namespace {

constexpr size_t kChunkBytes = size_t{1} << 20;
constexpr std::string_view kGzipMagic = "\x1f\x8b";
constexpr std::string_view kBomb =
    "the gzip data expands more than a trace does; if it is one, unpack it first";

std::shared_ptr<z_stream> open_gzip() {
  std::shared_ptr<z_stream> stream(new z_stream{}, [](z_stream* done) {
    inflateEnd(done);
    delete done;
  });
  // The 16 asks for gzip's header and checksum.
  if (inflateInit2(stream.get(), MAX_WBITS + 16) != Z_OK) throw std::bad_alloc();
  return stream;
}

void give(z_stream& stream, std::string_view packed) {
  stream.next_in = reinterpret_cast<const Bytef*>(packed.data());
  stream.avail_in = static_cast<uInt>(packed.size());
}

}  // namespace

Input::Input(const std::string& path, std::function<void(size_t)> on_read)
    : name_(path == kStandardInput ? "stdin" : path),
      on_read_(std::move(on_read)),
      file_(nullptr, std::fclose),
      read_buffer_(std::make_unique_for_overwrite<char[]>(kChunkBytes)) {
  if (path != kStandardInput) {
    file_.reset(std::fopen(path.c_str(), "rbe"));
    if (!file_) throw std::system_error(errno, std::generic_category(), name_);
  }
  chunk_ = read();
  if (chunk_.starts_with(kGzipMagic)) {
    gzip_ = open_gzip();
    give(*gzip_, chunk_);
    unpack_buffer_ = std::make_unique_for_overwrite<char[]>(kChunkBytes);
    chunk_ = unpack();
  }
  chunk_ = without_bom(chunk_);
}

std::string_view Input::advance() {
  position_.pass(chunk_);
  passed_bytes_ += chunk_.size();
  if (passed_bytes_ - last_record_at_ > kGapBytesMax) {
    fail(fmt::format("no span, log entry or row in the {} MiB before line {}", kGapBytesMax >> 20,
                     position_.line));
  }
  if (passed_bytes_ > kGzipHarmlessBytes && passed_bytes_ > read_bytes_ * kGzipRatioMax) fail(kBomb);
  chunk_ = gzip_ ? unpack() : read();
  return chunk_;
}

std::string Input::place(size_t offset) const {
  Position position = position_;
  position.pass(chunk_.substr(0, offset));
  return fmt::format("{}:{}:{}", name_, position.line, position.column);
}

void Input::count_record() {
  last_record_at_ = passed_bytes_;
  ++records_;
  if (records_ > kGzipHarmlessRecords && records_ > read_bytes_) fail(kBomb);
}

void Input::Position::pass(std::string_view text) {
  for (size_t end = text.find('\n'); end != std::string_view::npos; end = text.find('\n')) {
    text.remove_prefix(end + 1);
    ++line;
    column = 1;
  }
  column += text.size();
}

void Input::fail(std::string_view cause) const {
  throw std::runtime_error(fmt::format("{}: {}", name_, cause));
}

std::string_view Input::read() {
  std::FILE* const file = file_ ? file_.get() : stdin;
  // A terminal would wait for a second end of input.
  if (std::feof(file) != 0) return {};
  const size_t bytes = std::fread(read_buffer_.get(), 1, kChunkBytes, file);
  if (std::ferror(file) != 0) throw std::system_error(errno, std::generic_category(), name_);
  read_bytes_ += bytes;
  on_read_(bytes);
  return {read_buffer_.get(), bytes};
}

// gzread would do, but it drops without a word all that follows a member whose header is damaged.
std::string_view Input::unpack() {
  z_stream& stream = *gzip_;
  stream.next_out = reinterpret_cast<Bytef*>(unpack_buffer_.get());
  stream.avail_out = kChunkBytes;
  while (stream.avail_out > 0) {
    if (stream.avail_in == 0) give(stream, read());
    if (stream.avail_in == 0 && !is_in_member_) break;
    const int status = inflate(&stream, Z_NO_FLUSH);
    is_in_member_ = status != Z_STREAM_END;
    if (status == Z_STREAM_END) {
      inflateReset(&stream);
    } else if (status != Z_OK) {
      fail(fmt::format("the gzip data is {} at byte {}", status == Z_BUF_ERROR ? "truncated" : "damaged",
                       read_bytes_ - stream.avail_in));
    }
  }
  return {unpack_buffer_.get(), kChunkBytes - stream.avail_out};
}

}  // namespace agentgpu::ctl::trace
