#include "perf/gpu_probes/daemon.hpp"

#include <fcntl.h>

#include <fstream>
#include <sstream>
#include <thread>
#include <vector>

#include "perf/gpu_probes/gpu.hpp"
#include "shm/protocol.hpp"

namespace agentgpu::probes {
namespace {

using namespace std::chrono_literals;

// Starting makes a CUDA context and runs the self-test.
constexpr int64_t kStartNsMax = 20'000'000'000;

shm::Descriptor open_file(const std::string& path, int flags) {
  return shm::Descriptor(shm::checked(::open(path.c_str(), flags | O_CLOEXEC, 0600), path));
}

template <typename Condition>
bool sleep_until(int64_t patience_ns, Condition holds) {
  const int64_t deadline_ns = shm::monotonic_ns() + patience_ns;
  while (!holds()) {
    if (shm::monotonic_ns() > deadline_ns) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

}  // namespace

Daemon::Daemon(const ctl::harness::TemporaryFolder& folder, Parking parking)
    : socket_(folder.file("socket")), log_(folder.file("log")) {
  const std::string program = std::filesystem::read_symlink("/proc/self/exe").replace_filename("agentgpud");
  const std::vector<const char*> arguments{program.c_str(),
                                           "--engine=cuda",
                                           "--socket",
                                           socket_.c_str(),
                                           parking == Parking::kNever ? "--no-park" : "--park-after-us=500",
                                           nullptr};
  const shm::Descriptor log = open_file(log_, O_WRONLY | O_CREAT | O_TRUNC);
  // CUDA has threads in this process, so the child may only make system calls.
  process_.emplace([&] {
    dup2(log.get(), STDOUT_FILENO);
    dup2(log.get(), STDERR_FILENO);
    execv(program.c_str(), const_cast<char* const*>(arguments.data()));
    return 127;
  });

  if (!sleep_until(kStartNsMax, [&] { return try_to_connect(); })) fail("did not get ready");
  status_ = {open_file(shm::status_path(socket_), O_RDONLY), shm::Access::kReadOnly};
  round_trip();
}

bool Daemon::try_to_connect() {
  if (process_->has_ended()) fail(process_->ending());
  try {
    client_.emplace(socket_);
  } catch (const Error& error) {
    if (error.code() != AGENTGPU_ERROR_NO_DAEMON && error.code() != AGENTGPU_ERROR_CLOSED) fail(error.what());
  }
  return client_.has_value();
}

// Only the engine knows the sessions, so refusing one that doesn't exist takes the whole trip.
void Daemon::round_trip() {
  static const Input input = resume(session_of("absent"));
  Decision decision{};
  try {
    client_->submit(input);
    if (!spin_until([&] { return !client_->poll({&decision, 1}).empty(); })) fail("does not answer");
  } catch (const Error& error) {
    fail(std::string("dropped its client: ") + error.what());
  }
  if (decision.status != AGENTGPU_REFUSED) fail("resumed a session that does not exist");
}

void Daemon::await_parked() const {
  if (!sleep_until(kPatienceNs, [&] { return is_parked(); })) fail("does not park");
}

bool Daemon::is_parked() const { return shm::load(status_->parked, std::memory_order_relaxed) != 0; }

uint64_t Daemon::launches() const { return shm::load(status_->launches, std::memory_order_relaxed); }

void Daemon::stop() {
  process_->terminate();
  if (!sleep_until(kPatienceNs, [&] { return process_->has_ended(); })) fail("does not stop on SIGTERM");
  if (!process_->succeeded()) fail(process_->ending());
}

void Daemon::fail(const std::string& what) const {
  std::ostringstream message;
  message << "agentgpud " << what << '\n' << std::ifstream(log_).rdbuf();
  throw std::runtime_error(message.str());
}

}  // namespace agentgpu::probes
