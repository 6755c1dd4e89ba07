#include "ctl/output/text.hpp"
#include "ctl/output/printable.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <stdexcept>
#include <system_error>

namespace agentgpu::ctl {

std::string read_file(const std::string& path, size_t bytes_max) {
  std::ifstream file(path, std::ios::binary);
  std::string text;
  std::array<char, 1 << 16> chunk{};
  while (file.read(chunk.data(), chunk.size()).gcount() > 0) {
    text.append(chunk.data(), file.gcount());
    if (text.size() > bytes_max) {
      throw std::runtime_error(
          fmt::format("{}: larger than the limit of {} bytes", path, grouped(bytes_max)));
    }
  }
  if (!file.eof()) throw std::system_error(errno, std::generic_category(), path);
  return text;
}

void write_file(const std::string& path, std::string_view text) {
  std::ofstream file(path, std::ios::binary);
  file << text;
  file.close();
  if (!file) throw std::system_error(errno, std::generic_category(), path);
}

std::string_view without_bom(std::string_view text) {
  constexpr std::string_view kBom = "\xEF\xBB\xBF";
  return text.starts_with(kBom) ? text.substr(kBom.size()) : text;
}

std::string grouped(size_t number) { return fmt::to_string(fmt::group_digits(number)); }

std::string counted(size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", grouped(count), noun, count == 1 ? "" : "s");
}

void print_row(std::string_view label, std::string_view value) {
  fmt::print("{:<16} {}\n", label, printable(value));
}

void print_table(const Table& table) {
  std::vector<size_t> widths(table.front().size());
  for (const auto& row : table) {
    for (size_t at = 0; at < row.size(); ++at) widths[at] = std::max(widths[at], row[at].size());
  }
  for (const auto& row : table) {
    for (size_t at = 0; at < row.size(); ++at)
      fmt::print("{}{:>{}}", at == 0 ? "" : "  ", row[at], widths[at]);
    fmt::print("\n");
  }
}

void flush_output() {
  if (std::fflush(stdout) != 0) throw std::system_error(errno, std::generic_category(), "standard output");
}

}  // namespace agentgpu::ctl
