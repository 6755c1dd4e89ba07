// Journals of plain text, for the tests of files and blocks.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "journal/reader.hpp"
#include "journal/writer.hpp"

namespace agentgpu::test {

using Bodies = std::vector<std::string>;

inline std::string block_of(const std::string& body) {
  return std::string(journal::kBlockHeaderBytes, '\0').append(body);
}

inline void append(journal::Writer& writer, const std::string& body) {
  std::string block = block_of(body);
  writer.start(block);
  writer.finish(-1);
}

inline void begin_file(journal::Writer& writer, const std::string& body) {
  std::string block = block_of(body);
  writer.begin_file(block);
}

inline Bodies read_rest(journal::Reader& reader) {
  Bodies bodies;
  while (const auto block = reader.next()) bodies.emplace_back(block->body);
  return bodies;
}

inline journal::Writer reopen(journal::Disk& disk) {
  journal::Reader reader(disk);
  read_rest(reader);
  return {disk, reader};
}

struct Reading {
  Bodies bodies;
  std::vector<std::string> damage;
  std::optional<journal::TornTail> torn_tail;
};

// Reads past damage.
inline Reading read_all(journal::Disk& disk) {
  Reading reading;
  journal::Reader reader(disk,
                         [&](const journal::Damage& damage) { reading.damage.emplace_back(damage.what()); });
  reading.bodies = read_rest(reader);
  reading.torn_tail = reader.torn_tail();
  return reading;
}

}  // namespace agentgpu::test
