// agentgpud on the emulated GPU. SIGUSR1 makes its kernel fault, and SIGUSR2 makes it hang.
#include <csignal>
#include <thread>

#include "daemon/settings/command.hpp"
#include "tests/emulator/runtime/context.hpp"

namespace {

using agentgpu::emulator::Defect;

// Not before the daemon has blocked the signals that are its own.
void take_orders(const sigset_t& orders) {
  std::thread([orders] {
    for (int order = 0; ::sigwait(&orders, &order) == 0;)
      agentgpu::emulator::LockedContext()->defect =
          order == SIGUSR1 ? Defect::kKernelFaults : Defect::kKernelHangs;
  }).detach();
}

}  // namespace

int main(int argc, char** argv) {
  sigset_t orders;
  sigemptyset(&orders);
  sigaddset(&orders, SIGUSR1);
  sigaddset(&orders, SIGUSR2);
  ::pthread_sigmask(SIG_BLOCK, &orders, nullptr);
  return agentgpu::daemon::run_command(argc, argv, [&] {
    take_orders(orders);
    return agentgpu::device::open_gpu();
  });
}
