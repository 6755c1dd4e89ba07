#include "perf/kernel_cost/phases.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>
#include <stdexcept>
#include <string>

namespace agentgpu::kernel_cost {
namespace {

// The innermost of these that an instruction is in decides.
const std::map<std::string, Phase> kPhases{{"Poll::run", kPoll},
                                           {"Admission::admit_inputs", kAdmit},
                                           {"Order::run", kOrder},
                                           {"Wave::resolve", kFind},
                                           {"Wave::step_cohorts", kGroup},
                                           {"ScalarRunner::run", kRules},
                                           {"Stepper::run_compiled", kRules},
                                           {"Stepper::run", kStep},
                                           {"Admission::consume_inputs", kPublish},
                                           {"Publisher::publish_indexes", kPublish},
                                           {"StepRecorder::record", kLog},
                                           {"ChangeLogWriter::open_page", kLog},
                                           {"ChangeLogWriter::close_page", kLog},
                                           {"ParkedFlags::raise", kParking},
                                           {"ParkedFlags::lower", kParking},
                                           {"Census::publish", kParking}};
constexpr const char* kOncePerRound = "Poll::poll_control";
constexpr const char* kSlotReader = "load_afresh";

// "Wave::run" of "void agentgpu::device::Wave<agentgpu::device::CudaTeam>::run(unsigned short*)". A lambda
// has the name of the function that it is written in.
std::string short_name(std::string_view signature) {
  std::string name;
  int depth = 0;
  for (const char c : signature) {
    if (c == '(' && depth == 0) break;
    if (c == '<') ++depth;
    if (depth == 0) name += c;
    if (c == '>') --depth;
  }
  constexpr std::string_view kNamespace = "agentgpu::device::";
  const size_t start = name.rfind(kNamespace);
  return start == std::string::npos ? name : name.substr(start + kNamespace.size());
}

}  // namespace

std::vector<Role> find_roles(const emulator::Program& program) {
  std::map<std::string_view, std::string> names;
  std::set<std::string> missing{kOncePerRound, kSlotReader};
  for (const auto& named : kPhases) missing.insert(named.first);

  std::vector<Role> roles;
  for (const emulator::Statement& statement : program.entry.statements) {
    Role& role = roles.emplace_back();
    const std::vector<emulator::Frame> frames = program.module.frames_of(statement);
    for (const emulator::Frame& frame : frames) {
      const auto [place, is_new] = names.try_emplace(frame.function);
      if (is_new) missing.erase(place->second = short_name(program.module.function_of(frame)));
      const std::string& name = place->second;
      if (!role.phase && kPhases.contains(name)) role.phase = kPhases.at(name);
      const std::string_view file = program.module.files.at(frame.file);
      if (file.find("/device/") != std::string_view::npos)
        role.lines.insert(0, fmt::format("{}:{} ", file.substr(file.rfind('/') + 1), frame.line));
      role.starts_round |= name == kOncePerRound;
      role.reads_slot |= name == kSlotReader;
    }
    if (!role.phase && !frames.empty() && frames.back().line != 0) role.phase = kOther;
  }
  if (!missing.empty())
    throw std::runtime_error(fmt::format("the kernel has no {}: update {}", *missing.begin(), __FILE__));
  return roles;
}

}  // namespace agentgpu::kernel_cost
