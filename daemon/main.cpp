#include "daemon/settings/command.hpp"

int main(int argc, char** argv) {
  return agentgpu::daemon::run_command(argc, argv, agentgpu::device::open_gpu);
}
