#include "ctl/doctor/driver.hpp"

#include <dlfcn.h>

#include <array>
#include <span>

namespace agentgpu::ctl::doctor {
namespace {

// Both libraries return 0 for success. Neither is unloaded, since they start threads.
class VendorLibrary {
 public:
  explicit VendorLibrary(const char* name) : handle_(::dlopen(name, RTLD_NOW)) {}

  [[nodiscard]] bool is_loaded() const { return handle_ != nullptr; }

  template <typename... Arguments>
  int operator()(const char* name, Arguments... arguments) const {
    void* const function = is_loaded() ? ::dlsym(handle_, name) : nullptr;
    return function != nullptr ? reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) : -1;
  }

 private:
  void* handle_;
};

std::optional<std::vector<Driver::Process>> processes_on(const char* bus_id) {
  struct Entry {  // nvmlProcessInfo_t
    uint32_t pid;
    uint64_t bytes;  // All ones if it is not known.
    uint32_t gpu_instance, compute_instance;
  };
  constexpr unsigned kEntriesMax = 4096;

  const VendorLibrary nvml("libnvidia-ml.so.1");
  if (nvml("nvmlInit_v2") != 0) return std::nullopt;
  void* device = nullptr;
  std::vector<Entry> entries(kEntriesMax);
  void* const table = entries.data();
  unsigned count = kEntriesMax;
  const bool is_listed = nvml("nvmlDeviceGetHandleByPciBusId_v2", bus_id, &device) == 0 &&
                         nvml("nvmlDeviceGetComputeRunningProcesses_v3", device, &count, table) == 0;
  nvml("nvmlShutdown");
  if (!is_listed) return std::nullopt;
  std::vector<Driver::Process> processes;
  for (const Entry& entry : std::span(entries).first(count))
    processes.push_back({entry.pid, entry.bytes != UINT64_MAX ? std::optional(entry.bytes) : std::nullopt});
  return processes;
}

Driver::Gpu describe(const VendorLibrary& cuda, int device) {
  // Of CUdevice_attribute and CUcomputemode.
  enum { kKernelTimeout = 17, kComputeMode = 20, kMajor = 75, kMinor = 76, kMpsEnabled = 133 };
  enum { kProhibited = 2, kExclusiveProcess = 3 };
  const auto attribute = [&](int which) {
    int value = 0;
    cuda("cuDeviceGetAttribute", &value, which, device);
    return value;
  };
  const auto text = [&](const char* function) {
    std::array<char, 256> buffer{};
    cuda(function, buffer.data(), static_cast<int>(buffer.size() - 1), device);
    return std::string(buffer.data());
  };
  return {.name = text("cuDeviceGetName"),
          .capability = 10 * attribute(kMajor) + attribute(kMinor),
          .has_display_watchdog = attribute(kKernelTimeout) != 0,
          .has_mps = attribute(kMpsEnabled) != 0,
          .is_exclusive = attribute(kComputeMode) == kExclusiveProcess,
          .is_prohibited = attribute(kComputeMode) == kProhibited,
          .processes = processes_on(text("cuDeviceGetPCIBusId").c_str())};
}

}  // namespace

Driver ask_driver() {
  Driver driver;
  const VendorLibrary cuda("libcuda.so.1");
  if (!cuda.is_loaded()) {
    driver.load_error = ::dlerror();
    return driver;
  }
  cuda("cuDriverGetVersion", &driver.cuda_version);
  int device = 0;
  driver.error = cuda("cuInit", 0U);
  if (driver.error == 0) driver.error = cuda("cuDeviceGet", &device, 0);
  if (driver.error == 0) {
    driver.gpu = describe(cuda, device);
  } else {
    const char* name = nullptr;
    cuda("cuGetErrorName", driver.error, &name);
    driver.error_name = name != nullptr ? name : "error " + std::to_string(driver.error);
  }
  return driver;
}

}  // namespace agentgpu::ctl::doctor
