// Can a sealed memfd be registered? And does registering wait for a running kernel?
#include <fcntl.h>

#include <functional>
#include <future>
#include <optional>
#include <thread>

#include "ctl/harness/process.hpp"
#include "perf/gpu_probes/gpu.hpp"
#include "perf/gpu_probes/probes.hpp"

namespace agentgpu::probes {
namespace {

using namespace std::chrono_literals;

constexpr size_t kSegmentBytes = sizeof(shm::Segment);

// Runs in a child, which makes no CUDA call and has a mapping of its own, as a client does.
int act_as_client(const shm::Descriptor& memfd) {
  try {
    const auto memory = shm::map_file(memfd, kSegmentBytes, shm::Access::kReadWrite);
    for (uint32_t number = 1; number <= sized(1000U, 20U); ++number) {
      if (!exchange(*static_cast<Mailbox*>(memory.get()), number)) return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
  } catch (const std::exception&) {
    return EXIT_FAILURE;
  }
}

void serve_a_client(Findings& findings) {
  const shm::Descriptor memfd = shm::create_memfd("probe", kSegmentBytes);
  const auto memory = shm::map_file(memfd, kSegmentBytes, shm::Access::kReadWrite);
  Mailbox& mailbox = *static_cast<Mailbox*>(memory.get());
  ctl::harness::Child client([&] { return act_as_client(memfd); });
  // Its first ping shows that it has mapped the memory.
  require(spin_until([&] { return shm::load(mailbox.ping, std::memory_order_acquire) != 0; }),
          "a second process cannot map the memfd");

  shm::seal_writes(memfd);
  const bool keeps_pages = fallocate(memfd.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4096) != 0;
  findings.add("hole_punching_refused", keeps_pages);
  require(keeps_pages, "the seals let a client punch a hole under registered pages");

  std::optional<Registration> registration;
  findings.add("register_ns", time_ns([&] { registration.emplace(memory.get(), kSegmentBytes); }));
  {
    const Stream stream;
    const Resident kernel(stream, mailbox.ping);
    stream.launch(launch_echo, static_cast<Mailbox*>(registration->device_address()), false);
    // The client gives up by itself.
    while (!client.has_ended()) std::this_thread::sleep_for(1ms);
    kernel.stop();
  }
  require(client.succeeded(), "the kernel does not answer a second process, which " + client.ending());
  findings.add("second_process_round_trips", shm::load(mailbox.pong, std::memory_order_acquire));
  findings.add("unregister_ns", time_ns([&] { registration.reset(); }));
}

// Makes the call beside a resident kernel, which is stopped if the call is not back within a second.
bool waits_for_a_kernel(const std::function<void()>& call) {
  const Stream stream;
  const Shared<Mailbox> mailbox;
  Echo kernel(stream, mailbox);
  kernel.round_trip();

  std::future<void> calling = std::async(std::launch::async, call);
  const bool waits = calling.wait_for(sized(1000ms, 100ms)) == std::future_status::timeout;
  kernel.ask_to_stop();
  calling.get();
  kernel.stop();
  return waits;
}

}  // namespace

void probe_registration(Findings& findings) {
  serve_a_client(findings);

  std::optional<Shared<Pipe>> other;
  findings.add("register_waits_for_kernel", waits_for_a_kernel([&] { other.emplace(); }));
  findings.add("unregister_waits_for_kernel", waits_for_a_kernel([&] { other.reset(); }));
}

}  // namespace agentgpu::probes
