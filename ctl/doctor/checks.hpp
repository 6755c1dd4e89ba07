// The checks that `doctor` runs, and what each of them finds.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ctl/doctor/daemon_facts.hpp"
#include "ctl/doctor/doctor.hpp"

namespace agentgpu::ctl::doctor {

enum class Grade : uint8_t {
  kOk,
  kNote,     // Worth knowing, and often meant.
  kWarning,  // It works, but worse than it could, or not for long.
  kProblem   // Something fails now, or will at the next start.
};

struct Finding {
  std::string_view check;
  Grade grade;
  std::string text;
  std::string advice = {};  // Unless it is ok.
};

using Findings = std::vector<Finding>;

Findings check_daemon(const DaemonFacts& facts, const DoctorOptions& options);
Findings check_cluster(const DaemonFacts& facts, const DoctorOptions& options);
Findings check_socket(const DaemonFacts& facts, const DoctorOptions& options);
Findings check_gpu(const DaemonFacts& facts, const DoctorOptions& options);
Findings check_host(const DaemonFacts& facts, const DoctorOptions& options);
Findings check_disk(const DaemonFacts& facts, const DoctorOptions& options);
// For a daemon that answers.
Finding check_runs(const DaemonFacts& facts);

}  // namespace agentgpu::ctl::doctor
