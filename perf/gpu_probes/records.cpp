// Does any of 100 million records arrive torn or stale, in either direction?
#include "perf/gpu_probes/gpu.hpp"
#include "perf/gpu_probes/probes.hpp"

namespace agentgpu::probes {
namespace {

uint32_t records() { return sized(100'000'000U, 4 * Pipe::kSlots); }

// Waits until the kernel's `index` is other than `stuck`. Pairs with `release_to_host`.
uint32_t await_kernel(const Resident& kernel, const uint32_t& index, uint32_t stuck) {
  uint32_t seen = stuck;
  if (spin_until([&] { return (seen = shm::load(index, std::memory_order_acquire)) != stuck; })) return seen;
  kernel.stop();  // If the kernel faulted, this tells more.
  throw std::runtime_error(fmt::format("the kernel's ring index stays at {}", stuck));
}

// Each direction returns how many wrong pieces its consumer saw.
uint64_t send_to_gpu(const Stream& stream, const Shared<Pipe>& pipe) {
  auto& ring = pipe->ring;
  const uint32_t count = records();
  const Resident kernel(stream, pipe->stop);
  stream.launch(launch_consume, pipe.on_device(), count);
  uint32_t head = 0;
  for (uint32_t tail = 0; tail < count;) {
    head = await_kernel(kernel, ring.head, tail - Pipe::kSlots);
    for (const uint32_t end = batch_end(head, tail, count); tail < end; ++tail) {
      for (uint32_t i = 0; i < kPieces; ++i) ring.at(tail).pieces[i] = piece_to_send(tail, i);
    }
    shm::store(ring.tail, tail, std::memory_order_release);  // For the acquire in `await_host`.
  }
  while (head != count) head = await_kernel(kernel, ring.head, head);
  kernel.stop();
  return pipe->wrong_pieces;
}

uint64_t receive_from_gpu(const Stream& stream, const Shared<Pipe>& pipe) {
  auto& ring = pipe->ring;
  const uint32_t count = records();
  const Resident kernel(stream, pipe->stop);
  stream.launch(launch_produce, pipe.on_device(), count);
  uint64_t wrong_pieces = 0;
  for (uint32_t head = 0; head < count;) {
    const uint32_t tail = await_kernel(kernel, ring.tail, head);
    // The newest record first: if any is late, it is that one.
    for (uint32_t record = tail; record-- > head;) {
      for (uint32_t i = 0; i < kPieces; ++i) wrong_pieces += !is_right(ring.at(record).pieces[i], record, i);
    }
    head = tail;
    shm::store(ring.head, head, std::memory_order_release);  // For the acquire in `await_host`.
  }
  kernel.stop();
  return wrong_pieces;
}

template <typename Direction>
uint64_t measure(Findings& findings, const std::string& name, Direction direction) {
  const Stream stream;
  const Shared<Pipe> pipe;
  uint64_t wrong_pieces = 0;
  const int64_t elapsed_ns = time_ns([&] { wrong_pieces = direction(stream, pipe); });
  require(wrong_pieces > 0, name + ": the consumer missed the stale piece that was planted");
  findings.add(name + "_wrong_pieces", wrong_pieces - 1);
  findings.add(name + "_records_per_second", int64_t{records()} * 1'000'000'000 / elapsed_ns);
  return wrong_pieces - 1;
}

}  // namespace

void probe_records(Findings& findings) {
  findings.add("records", records());
  uint64_t wrong_pieces = measure(findings, "to_gpu", send_to_gpu);
  wrong_pieces += measure(findings, "from_gpu", receive_from_gpu);
  require(wrong_pieces == 0, "records arrived torn or stale");
}

}  // namespace agentgpu::probes
