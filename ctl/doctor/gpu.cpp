// Whether the GPU suits a resident kernel. The CPU engine can always take over, so nothing here is a problem.
#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <thread>

#include "ctl/doctor/checks.hpp"
#include "ctl/doctor/driver.hpp"
#include "ctl/output/units.hpp"
#include "shm/duration.hpp"

namespace agentgpu::ctl::doctor {
namespace {

using enum Grade;

constexpr int kBuiltForCuda = AGENTGPU_CUDA_MAJOR;  // 0 without the CUDA engine.
constexpr int kCudaMin = std::max(kBuiltForCuda, 12);
constexpr int kCapabilityMin = 75;
constexpr size_t kProcessesNamedMax = 5;
constexpr const char* kOtherGpuAdvice = "give the daemon another GPU with CUDA_VISIBLE_DEVICES";

std::optional<Driver> ask_driver_within(int64_t timeout_ns) {
  std::packaged_task ask(ask_driver);
  std::future<Driver> answer = ask.get_future();
  std::thread(std::move(ask)).detach();
  if (answer.wait_for(std::chrono::nanoseconds(timeout_ns)) == std::future_status::timeout)
    return std::nullopt;
  return answer.get();
}

const char* advice_for(int error) {
  switch (error) {
    case Driver::kStubLibrary: return "take the CUDA toolkit's stubs folder out of LD_LIBRARY_PATH";
    case Driver::kVersionMismatch: return "the driver's library and its kernel module differ; reboot";
    default:
      return "see `nvidia-smi` and `dmesg`, and that nvidia-uvm is loaded and /dev/nvidia* can be opened";
  }
}

Finding judge_driver(const Driver& driver, const DaemonFacts& facts) {
  const char* const outcome =
      facts.is_on_gpu() ? "though the daemon has one" : "so the engine runs on the CPU";
  if (!driver.load_error.empty()) {
    return {"driver", kNote, fmt::format("there is none of NVIDIA's, {}: {}", outcome, driver.load_error),
            "all works without a GPU; to use one, install its driver, or run the container with --gpus"};
  }
  if (driver.error == Driver::kNoDevice) {
    return {"driver", kNote, fmt::format("it sees no GPU, {}", outcome),
            "if there is one, see CUDA_VISIBLE_DEVICES, and that /dev/nvidia* can be opened"};
  }
  if (driver.error != 0)
    return {"driver", kWarning, "it does not start: " + driver.error_name, advice_for(driver.error)};
  const std::string text =
      fmt::format("it supports CUDA {}.{}", driver.cuda_version / 1000, driver.cuda_version % 1000 / 10);
  if (driver.cuda_version / 1000 >= kCudaMin) return {"driver", kOk, text};
  return {"driver", kWarning, text + ", which is too old",
          fmt::format("install one for CUDA {} or later", kCudaMin)};
}

Finding judge_gpu(const Driver::Gpu& gpu) {
  const std::string text =
      fmt::format("{}, of compute capability {}.{}", gpu.name, gpu.capability / 10, gpu.capability % 10);
  if (gpu.capability < kCapabilityMin)
    return {"gpu", kWarning, text + "; the kernel needs 7.5", kOtherGpuAdvice};
  if (gpu.is_prohibited)
    return {"gpu", kWarning, text + "; its compute mode lets no process in",
            "as root, run `nvidia-smi -c DEFAULT`"};
  return {"gpu", kOk, text};
}

Finding judge_display(const Driver::Gpu& gpu) {
  if (!gpu.has_display_watchdog) return {"display", kOk, "no watchdog limits how long a kernel may run"};
  return {"display", kWarning, "the GPU drives a display, whose watchdog would kill a resident kernel",
          fmt::format("{}, or move the display to another", kOtherGpuAdvice)};
}

std::string list_of(const std::vector<Driver::Process>& processes) {
  std::string list;
  for (size_t i = 0; i < std::min(processes.size(), kProcessesNamedMax); ++i) {
    const auto& [pid, bytes] = processes[i];
    std::string name = "process";
    std::ifstream(fmt::format("/proc/{}/comm", pid)) >> name;
    list += fmt::format("{}{} {}", i > 0 ? ", " : "", name, pid);
    if (bytes) list += fmt::format(" ({})", brief_bytes(*bytes));
  }
  if (processes.size() > kProcessesNamedMax)
    list += fmt::format(" and {} more", processes.size() - kProcessesNamedMax);
  return list;
}

Findings judge_sharing(const Driver::Gpu& gpu, const DaemonFacts& facts) {
  Finding mps{"mps", kOk, gpu.has_mps ? "it is on, so processes run side by side" : "it is off"};
  if (!gpu.processes) {
    return {{"gpu_users", kNote, "NVML does not say who else uses the GPU, to the daemon either",
             "install libnvidia-ml.so.1 with the driver; without it, `auto` takes a GPU that others use"},
            mps};
  }
  std::vector<Driver::Process> others = *gpu.processes;
  const auto is_daemon = [&](const Driver::Process& one) { return static_cast<pid_t>(one.pid) == facts.pid; };
  // NVML gives the host's numbers, so in a container the daemon is listed under another.
  const bool hides_daemon = std::erase_if(others, is_daemon) == 0 && facts.is_on_gpu();
  if (others.size() <= (hides_daemon ? 1 : 0))
    return {{"gpu_users", kOk, "no other process computes on the GPU"}, mps};

  const std::string text =
      fmt::format("the GPU is used by {}{}", list_of(others), hides_daemon ? ", the daemon among them" : "");
  if (gpu.has_mps) return {{"gpu_users", kOk, text}, mps};
  const char* const harm = gpu.is_exclusive
                               ? "its compute mode lets in only one"
                               : "a resident kernel is time-sliced with them, so `auto` takes the CPU";
  return {{"gpu_users", kWarning, fmt::format("{}; {}", text, harm),
           fmt::format("{}, or a MIG slice, or use MPS", kOtherGpuAdvice)},
          {"mps", kNote, mps.text,
           "to share the GPU, run `nvidia-cuda-mps-control -d`, and restart the daemon and the others as one "
           "user"}};
}

Findings judge(const std::optional<Driver>& driver, const DaemonFacts& facts, int64_t timeout_ns) {
  if (!driver) {
    return {{"driver", kWarning, "it has not answered in " + shm::format_duration(timeout_ns),
             "try a longer --timeout, and see `nvidia-smi` and `dmesg`; engine = \"cpu\" keeps the daemon "
             "clear of it"}};
  }
  if (!driver->gpu) return {judge_driver(*driver, facts)};
  Findings findings{judge_driver(*driver, facts), judge_gpu(*driver->gpu), judge_display(*driver->gpu)};
  std::ranges::move(judge_sharing(*driver->gpu, facts), std::back_inserter(findings));
  if (kBuiltForCuda == 0) {
    findings.push_back({"build", kNote, "this build has no CUDA engine",
                        "to use the GPU, build where an nvcc of CUDA 12.8 or later is on the PATH"});
  }
  return findings;
}

}  // namespace

Findings check_gpu(const DaemonFacts& facts, const DoctorOptions& options) {
  facts.adopt_cuda_variables();
  Findings findings = judge(ask_driver_within(options.timeout_ns), facts, options.timeout_ns);
  // What is wrong with a GPU can't harm a daemon that was told to leave it alone.
  if (facts.status && facts.status->engine_reason.ends_with("--engine cpu")) {
    for (Finding& finding : findings) finding.grade = std::min(finding.grade, kNote);
  }
  return findings;
}

}  // namespace agentgpu::ctl::doctor
