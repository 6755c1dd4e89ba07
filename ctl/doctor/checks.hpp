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

Findings check_daemon(const Patient& patient, const DoctorOptions& options);
Findings check_socket(const Patient& patient, const DoctorOptions& options);
Findings check_gpu(const Patient& patient, const DoctorOptions& options);
Findings check_host(const Patient& patient, const DoctorOptions& options);
Findings check_disk(const Patient& patient, const DoctorOptions& options);

}  // namespace agentgpu::ctl::doctor
