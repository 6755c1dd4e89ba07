// The flags of `calibrate`. Only main.cpp compiles this.
#pragma once

#include <CLI/CLI.hpp>

#include "ctl/calibrate/calibrate.hpp"

namespace agentgpu::ctl {

inline void add_flags(CLI::App& command, CalibrateOptions& options) {
  command.add_option("PROGRAM", options.program, "A program in TOML, or a preset's name")->required();
  command.add_option("--engine", options.engine, "auto also times a GPU if one will do; cuda fails without")
      ->check(CLI::IsMember({"auto", "cuda", "cpu"}))
      ->capture_default_str();
  command.add_option("--repeats", options.repeats, "Timings of each route at each size")
      ->check(CLI::Range(1U, CalibrateOptions::kRepeatsMax))
      ->capture_default_str();
}

}  // namespace agentgpu::ctl
