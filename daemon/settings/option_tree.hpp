// A program's commands and options as JSON, from which packaging/manuals makes man pages and completions.
#pragma once

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace agentgpu::daemon {

// In the order of declaration, since the set's own order is that of addresses.
inline std::vector<std::string> names_among(const CLI::App& app, const std::set<CLI::Option*>& options) {
  std::vector<std::string> names;
  for (const CLI::Option* declared : app.get_options()) {
    for (const CLI::Option* option : options) {
      if (option == declared) names.push_back(option->get_name());
    }
  }
  return names;
}

inline nlohmann::json option_json(const CLI::App& app, const CLI::Option& option) {
  std::vector<std::string> names;
  for (const std::string& name : option.get_snames()) names.push_back("-" + name);
  for (const std::string& name : option.get_lnames()) names.push_back("--" + name);
  if (option.get_positional()) names = {option.get_name(true)};
  return {{"names", names},
          {"description", option.get_description()},
          {"is_positional", option.get_positional()},
          {"is_flag", option.get_items_expected_max() == 0},
          {"is_required", option.get_required()},
          {"repeats", option.get_expected_max() > 1},
          {"type", option.get_type_name()},
          {"default", option.get_default_str()},
          {"needs", names_among(app, option.get_needs())},
          {"excludes", names_among(app, option.get_excludes())}};
}

inline nlohmann::json option_tree(const CLI::App& app) {
  nlohmann::json::array_t options;
  for (const CLI::Option* option : app.get_options()) options.push_back(option_json(app, *option));
  nlohmann::json::array_t commands;
  for (const CLI::App* command : app.get_subcommands({})) commands.push_back(option_tree(*command));
  return {{"name", app.get_name()},
          {"description", app.get_description()},
          {"footer", app.get_footer()},
          {"options", options},
          {"commands", commands}};
}

// Returns whether it printed. Only the installation passes this argument, so `--help` does not list it.
inline bool print_option_tree_if_asked(const CLI::App& app, int argc, char** argv) {
  if (argc != 2 || std::string_view(argv[1]) != "--option-tree") return false;
  fmt::print("{}\n", option_tree(app).dump());
  return true;
}

}  // namespace agentgpu::daemon
