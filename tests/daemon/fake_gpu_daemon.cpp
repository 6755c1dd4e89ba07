// agentgpud on a `FakeGpu`. SIGUSR1 makes its kernel fault, and SIGUSR2 stops its heartbeat.
#include <csignal>
#include <memory>
#include <thread>

#include "daemon/command.hpp"
#include "tests/support/fake_gpu.hpp"

namespace {

using agentgpu::test::FakeGpu;

// Its thread keeps the GPU for ever, since a destructor would wait for a kernel that never ends.
std::shared_ptr<agentgpu::device::Gpu> open_gpu(const sigset_t& orders) {
  const auto gpu = std::make_shared<FakeGpu>();
  std::thread([gpu, orders] {
    for (int order = 0; ::sigwait(&orders, &order) == 0;) {
      gpu->set_defect(order == SIGUSR1 ? FakeGpu::Defect::kFaults : FakeGpu::Defect::kNeverEnds);
    }
  }).detach();
  return gpu;
}

}  // namespace

int main(int argc, char** argv) {
  sigset_t orders;
  sigemptyset(&orders);
  sigaddset(&orders, SIGUSR1);
  sigaddset(&orders, SIGUSR2);
  ::pthread_sigmask(SIG_BLOCK, &orders, nullptr);
  return agentgpu::daemon::run_command(argc, argv, [&] { return open_gpu(orders); });
}
