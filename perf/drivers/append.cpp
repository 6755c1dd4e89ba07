// The floor of a durable round trip: one write and one fdatasync.
#include <fcntl.h>

#include "perf/drivers/driver.hpp"
#include "shm/descriptor.hpp"

namespace agentgpu::perf {
namespace {

constexpr size_t kWriteBytesMax = 1 << 16;

class Log {
 public:
  Log(std::string path, size_t write_bytes)
      : path_(std::move(path)),
        file_(shm::checked(::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600), path_)),
        record_(write_bytes, 'r') {
    commit(records_++);
  }

  bench::RoundTrip append(double seconds) {
    return bench::time_round_trips(
        seconds, [] {}, [&] { commit(records_++); });
  }

  // Over what was appended, so that the file system has no new size or blocks to record.
  bench::RoundTrip overwrite(double seconds) {
    return bench::time_round_trips(
        seconds, [] {}, [&] { commit(overwritten_++ % records_); });
  }

 private:
  void commit(size_t place) {
    const auto offset = static_cast<off_t>(place * record_.size());
    if (shm::checked(::pwrite(file_.get(), record_.data(), record_.size(), offset), path_) !=
        std::ssize(record_)) {
      throw std::runtime_error(path_ + ": a write was cut short");
    }
    shm::checked(::fdatasync(file_.get()), path_);
  }

  std::string path_;
  shm::Descriptor file_;
  std::string record_;
  size_t records_ = 0;
  size_t overwritten_ = 0;
};

void run(Arguments arguments) {
  Log log(arguments[0], parse_number<size_t>(arguments[1], 1, kWriteBytesMax));
  report("");
  serve_commands({{"append", [&](double seconds) { return members_of(log.append(seconds)); }},
                  {"overwrite", [&](double seconds) { return members_of(log.overwrite(seconds)); }}});
}

}  // namespace
}  // namespace agentgpu::perf

int main(int argc, char** argv) {
  return agentgpu::perf::run_driver({argv, argv + argc}, {"NEW_FILE", "WRITE_BYTES"}, agentgpu::perf::run);
}
