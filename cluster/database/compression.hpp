// The form in which the journal's writes are stored: their length in 4 bytes, and then an LZ4 block.
//
// The server needs several times as long to store a byte as we need to compress it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace agentgpu::cluster {

// The result lies in `room`, which is meant to be used again.
std::string_view compress(std::string_view bytes, std::string& room);
// Nothing if `stored` is damaged.
std::optional<std::string_view> decompress(std::string_view stored, std::string& room);

}  // namespace agentgpu::cluster
