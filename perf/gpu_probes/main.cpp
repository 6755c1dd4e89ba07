// gpu_probes NAME [--small] runs one probe and prints one JSON object. See docs/gpu/check.md.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "perf/gpu_probes/gpu.hpp"
#include "perf/gpu_probes/probes.hpp"

namespace agentgpu::probes {

void Findings::add_json(std::string_view name, std::string_view json) {
  members_ += fmt::format(R"({}"{}":{})", members_.empty() ? "" : ",", name, json);
}

void Findings::add_text(std::string_view name, std::string_view text) {
  add_json(name, nlohmann::json(text).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace));
}

void Findings::add_percentiles(std::string_view name, std::vector<int64_t> samples) {
  std::sort(samples.begin(), samples.end());
  const auto percentile = [&](size_t percent) { return samples.at(samples.size() * percent / 100); };
  add_json(name, fmt::format(R"({{"p50":{},"p99":{}}})", percentile(50), percentile(99)));
}

namespace {

constexpr int kWrongUsage = 2;
constexpr int kSkipped = 77;

struct Probe {
  std::string_view name;
  void (*run)(Findings&);
};

constexpr std::array kProbes{
    Probe{"device", probe_device},       Probe{"registration", probe_registration},
    Probe{"records", probe_records},     Probe{"costs", probe_costs},
    Probe{"parking", probe_parking},     Probe{"sigkill", probe_sigkill},
    Probe{"neighbour", probe_neighbour},
};

int run(const Probe& probe) {
  Findings findings;
  int exit_code = EXIT_SUCCESS;
  try {
    require_gpu();
    probe.run(findings);
  } catch (const NoGpu& absence) {
    findings.add_text("skipped", absence.what());
    exit_code = kSkipped;
  } catch (const std::exception& error) {
    findings.add_text("error", error.what());
    exit_code = EXIT_FAILURE;
  }
  std::puts(findings.json().c_str());
  return exit_code;
}

int run_named(std::string_view name) {
  std::string usage = "usage: gpu_probes";
  char separator = ' ';
  for (const Probe& probe : kProbes) {
    if (probe.name == name) return run(probe);
    usage.append(1, separator).append(probe.name);
    separator = '|';
  }
  std::fprintf(stderr, "%s [--small]\n", usage.c_str());
  return kWrongUsage;
}

}  // namespace
}  // namespace agentgpu::probes

// NOLINTNEXTLINE(bugprone-exception-escape): told to replace bad bytes, `dump` does not throw.
int main(int argc, char** argv) {
  // Loading a kernel at its first launch could wait for one that is resident.
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
  agentgpu::probes::is_small = argc == 3 && argv[2] == std::string_view("--small");
  return agentgpu::probes::run_named(argc == 2 || agentgpu::probes::is_small ? argv[1] : "");
}
