// Every limit on what a trace may hold, with its reason. docs/gpu/traces.md repeats them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace agentgpu::ctl::trace {

// One span, log entry, simulation or row is held whole. A prompt of a million tokens is about 4 MiB.
inline constexpr size_t kRecordBytesMax = size_t{64} << 20;
// A file that goes on for this long without a record is no trace.
inline constexpr uint64_t kGapBytesMax = uint64_t{256} << 20;
// Structured attributes of OTLP take four levels for each of their own.
inline constexpr size_t kDepthMax = 512;
// Of a session or a route.
inline constexpr size_t kNameBytesMax = 4096;
// Over all files. A call takes 48 bytes until the last file is read, and another span at most 24. The id
// of a conversation adds 16 to each.
inline constexpr size_t kRecordsMax = 100'000'000;
// How far above a model call another that wraps it is looked for. It also ends a cycle of parents.
inline constexpr uint8_t kAncestorsMax = 64;
// Of tokens or tool calls.
inline constexpr uint32_t kCountMax = 4'000'000'000;
// As nanoseconds they fit 63 bits.
inline constexpr int64_t kSecondsMax = 9'000'000'000;

// Gzip that says next to nothing is refused, once it has grown past what is harmless. Traces shrink to
// between a fifth and a fiftieth, and no record's time and id fit one byte.
inline constexpr uint64_t kGzipRatioMax = 200;
inline constexpr uint64_t kGzipHarmlessBytes = uint64_t{2} << 30;
inline constexpr uint64_t kGzipHarmlessRecords = 1'000'000;

}  // namespace agentgpu::ctl::trace
