// Text on its way in from a file, or out to a terminal.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace agentgpu::ctl {

// Throws if the file can't be read or holds more than `bytes_max`.
std::string read_file(const std::string& path, size_t bytes_max);

// Replaces the file. Throws if it can't.
void write_file(const std::string& path, std::string_view text);

std::string_view without_bom(std::string_view text);

// 1234567 as "1,234,567".
std::string grouped(size_t number);

// "1 call", "2,000 calls".
std::string counted(size_t count, std::string_view noun);

// A line of a two-column table. The value is made printable.
void print_row(std::string_view label, std::string_view value);

// Rows of equal length, in ASCII.
using Table = std::vector<std::vector<std::string>>;
// Aligns each column to the right.
void print_table(const Table& table);

// Throws if what was printed so far could not be written.
void flush_output();

}  // namespace agentgpu::ctl
