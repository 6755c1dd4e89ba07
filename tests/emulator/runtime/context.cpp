#include "tests/emulator/runtime/context.hpp"

#include <unistd.h>

#include <atomic>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <thread>

#include "tests/emulator/runtime/coverage.hpp"

namespace agentgpu::emulator {
namespace {

// A host that has made no call for this long may be waiting for a kernel through memory.
constexpr std::chrono::milliseconds kUnaskedAfter{1};

uint64_t seed_from(std::string_view text) {
  uint64_t seed = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), seed);
  if (error != std::errc() || end != text.data() + text.size())
    throw Fault("AGENTGPU_EMULATOR_SEED must be a whole number, not '{}'", text);
  return seed;
}

std::string read_ptx(const char* path) {
  std::ostringstream text;
  if (!(text << std::ifstream(path).rdbuf())) throw Fault("cannot read AGENTGPU_EMULATOR_PTX, '{}'", path);
  return text.str();
}

void write_all_coverage() try {
  const std::filesystem::path folder = std::getenv("AGENTGPU_EMULATOR_COVERAGE");
  const LockedContext context;
  for (const auto& [stub, program] : context->kernels.programs())
    write_coverage(program, folder / fmt::format("{}-{}.json", ::getpid(), stub));
} catch (const std::exception& fault) {
  abort_with(fault);
}

// Never destroyed, since the program's own static objects may hold the GPU.
class Process {
 public:
  static Process& get() {
    static Process& process = *new Process;
    return process;
  }

  // With the lock.
  void wake_thread() {
    if (!can_run()) return;
    if (!std::exchange(has_thread_, true)) std::thread([this] { run_unasked(); }).detach();
    has_work_.notify_one();
  }

  std::mutex mutex;
  Context context;
  // A mutex is not fair, so the thread goes by these to let callers in.
  std::atomic<uint64_t> calls = 0;
  std::atomic<uint32_t> callers = 0;

 private:
  Process() try {
    if (const char* const seed = std::getenv("AGENTGPU_EMULATOR_SEED"))
      context.device.machine.random.seed(seed_from(seed));
    if (const char* const path = std::getenv("AGENTGPU_EMULATOR_PTX"))
      context.kernels.replace_with(read_ptx(path));
    if (const char* const folder = std::getenv("AGENTGPU_EMULATOR_COVERAGE")) {
      std::filesystem::create_directories(folder);
      std::atexit(write_all_coverage);
    }
  } catch (const std::exception& fault) {
    abort_with(fault);
  }

  [[nodiscard]] bool can_run() const {
    return context.options.runs_unasked && context.device.is_busy() && !context.is_stuck();
  }

  [[noreturn]] void run_unasked() try {
    for (;;) {
      const uint64_t before = calls;
      std::this_thread::sleep_for(kUnaskedAfter);
      if (calls != before || callers > 0) continue;
      std::unique_lock lock(mutex);
      while (calls == before && can_run()) context.device.run(context.options.slice);
      has_work_.wait(lock, [this] { return can_run(); });
    }
  } catch (const std::exception& fault) {
    abort_with(fault);
  }

  std::condition_variable has_work_;
  bool has_thread_ = false;
};

}  // namespace

LockedContext::LockedContext() {
  ++Process::get().callers;
  ++Process::get().calls;
  lock_ = std::unique_lock(Process::get().mutex);
}

LockedContext::~LockedContext() {
  Process::get().wake_thread();
  ++Process::get().calls;
  --Process::get().callers;
}

Context& LockedContext::operator*() const { return Process::get().context; }

void abort_with(const std::exception& fault) {
  fmt::print(stderr, "emulated GPU: {}\n", fault.what());
  std::abort();
}

}  // namespace agentgpu::emulator
