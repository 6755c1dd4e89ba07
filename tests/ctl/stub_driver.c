// Stands in for both libcuda and NVML. Variables named STUB_* say what it reports. It has no way to make a
// context.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// NOLINTBEGIN(readability-identifier-naming): the names are the driver's.
#pragma GCC visibility push(default)

static char bus_id[] = "0000:3B:00.0";

static int setting(const char* name, int otherwise) {
  const char* const value = getenv(name);
  return value != NULL ? (int)strtol(value, NULL, 10) : otherwise;
}

int cuInit(unsigned flags) {
  while (setting("STUB_HANGS", 0)) pause();
  if (flags != 0) return 1;
  return setting("CUDA_VISIBLE_DEVICES", 0) < 0 ? 100 : setting("STUB_INIT", 0);
}

int cuDriverGetVersion(int* version) {
  *version = setting("STUB_CUDA", 99010);
  return 0;
}

int cuGetErrorName(int error, const char** name) {
  *name = error == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : NULL;
  return *name == NULL;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuDeviceGetName(char* name, int bytes, int device) {
  return snprintf(name, bytes, "Stub GPU %d", device) < 0;
}

int cuDeviceGetPCIBusId(char* id, int bytes, int device) {
  return snprintf(id, bytes, "%s", bus_id) < 0 || device;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case 17: *value = setting("STUB_DISPLAY", 0); break;
    case 20: *value = setting("STUB_COMPUTE_MODE", 0); break;
    case 75: *value = setting("STUB_MAJOR", 9); break;
    case 76: *value = 0; break;
    case 133: *value = setting("STUB_MPS", 0); break;
    default: return 1;
  }
  return device;
}

int nvmlInit_v2(void) { return setting("STUB_NVML", 0); }
int nvmlShutdown(void) { return 0; }

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** device) {
  *device = bus_id;
  return strcmp(id, bus_id) != 0;
}

struct Process {
  unsigned pid;
  unsigned long long bytes;
  unsigned gpu_instance, compute_instance;
};

// The second one's memory is not known.
int nvmlDeviceGetComputeRunningProcesses_v3(void* device, unsigned* count, void* table) {
  struct Process* const processes = table;
  char* rest = getenv("STUB_PIDS");
  for (*count = 0; rest != NULL && *rest != '\0'; ++*count)
    processes[*count] =
        (struct Process){(unsigned)strtoul(rest, &rest, 10), *count == 1 ? UINT64_MAX : 2000000000, 0, 0};
  return device != bus_id;
}

#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
