// Makes CLI11 read integers as decimal.
#pragma once

#include <CLI/CLI.hpp>
#include <cctype>
#include <string>

namespace agentgpu::daemon {

// CLI11 would read 010 as 8. Call this once every flag and subcommand is declared.
inline void read_numbers_as_decimal(CLI::App& app) {
  const auto without_leading_zeros = [](std::string number) {
    const size_t first = number.find_first_not_of(" +-");
    while (first < number.size() && number[first] == '0' &&
           std::isdigit(static_cast<unsigned char>(number[first + 1])) != 0) {
      number.erase(first, 1);
    }
    return number;
  };
  for (CLI::Option* option : app.get_options()) {
    const std::string type = option->get_type_name();
    if (type.starts_with("INT") || type.starts_with("UINT")) option->transform(without_leading_zeros);
  }
  for (CLI::App* command : app.get_subcommands({})) read_numbers_as_decimal(*command);
}

}  // namespace agentgpu::daemon
