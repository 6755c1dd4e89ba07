// Whatever another machine sends is refused as `Broken`, or changes only what that machine may change. Any
// log of the store's pages is refused, or gives pages that can be logged again.
#include <algorithm>
#include <array>
#include <set>

#include "cluster/database/page_log.hpp"
#include "cluster/peers/file_mirror.hpp"
#include "cluster/peers/peer.hpp"
#include "cluster/peers/ring_mirror.hpp"
#include "daemon/cluster/messages.hpp"
#include "daemon/cluster/roster.hpp"
#include "shm/mapping.hpp"
#include "tests/fuzz/target.hpp"

namespace agentgpu::fuzz {
namespace {

using cluster::FrameKind;
using shm::kFirstPosition;
using shm::Segment;

// The first byte of an input. Frames follow, or a row of the log.
enum Form : char { kFrames, kPageLog };

constexpr uint32_t kShards = 2;
constexpr size_t kCopyWords = 1100;  // Two pages and a part of one.
constexpr std::array<uint64_t, 3> kClients{1, 2, 3};

template <typename Action>
bool is_accepted(Action action) {
  try {
    action();
    return true;
  } catch (const cluster::Broken&) {
    return false;
  }
}

// One side's rings. They are on the heap, where the sanitizer sees an overrun.
template <auto Outgoing, auto Incoming>
class Side {
 public:
  Side() {
    for (Segment& segment : segments()) segment.start();
  }

  void take(std::string_view body) {
    size_t slots = 0;
    const auto tails = [] { return (segments()[0].*Incoming).tail + (segments()[1].*Incoming).tail; };
    const uint32_t tails_before = tails();
    const bool is_whole = is_accepted([&] {
      mirror_.apply(body, [&](Segment& segment, uint32_t position) {
        const auto& ring = segment.*Incoming;
        require(position - ring.tail < ring.slots.size(), "a slot is shown before it is published");
        ++slots;
      });
    });
    require(tails() - tails_before == slots, "the tails move by the slots that came");
    require(!is_whole || (body.size() - slots * sizeof(shm::InputSlot)) % sizeof(cluster::RingProgress) == 0,
            "a body that is accepted has no stray bytes");
    for (const Segment& segment : segments()) {
      require((segment.*Outgoing).tail == kFirstPosition && (segment.*Incoming).head == kFirstPosition &&
                  segment.closure == 0 && segment.trusted_until_ns == 0 && segment.spent.is_empty(),
              "the other side writes only its own words");
    }
    require(mirror_.collect(true).empty(), "what came is not sent back");
  }

 private:
  using Mirror = cluster::RingMirror<Outgoing, Incoming>;

  static std::span<Segment> segments() {
    static std::vector<Segment> kept(kShards);
    return kept;
  }

  Mirror mirror_{segments(), std::vector<typename Mirror::Start>(
                                 kShards, {kFirstPosition, kFirstPosition, kFirstPosition})};
};

void take_pages(std::string_view pages) {
  std::vector<uint64_t> copy(kCopyWords);
  const auto apply = [&] {
    cluster::apply_pages(pages, {reinterpret_cast<char*>(copy.data()), copy.size() * sizeof(uint64_t)});
  };
  if (!is_accepted(apply)) return;
  const std::vector<uint64_t> once = copy;
  apply();
  require(copy == once, "pages may come twice");
}

void take_vouch(std::string_view body) {
  std::set<uint64_t> dropped;
  daemon::Roster roster(kClients,
                        [&](uint64_t id) { require(dropped.insert(id).second, "a client ends once"); });
  std::set<uint64_t> ended;
  if (is_accepted([&] { roster.take_vouch(body); })) {
    Script list(body);
    const auto alive_count = list.take<uint64_t>();
    for (uint64_t i = 0; !list.is_over(); ++i) {
      const auto id = list.take<uint64_t>();
      if (i >= alive_count && std::ranges::count(kClients, id) > 0) ended.insert(id);
    }
  }
  require(dropped == ended, "only the clients that are said to have ended are dropped");
}

void take_message(std::string_view body) {
  is_accepted(
      [&] { require(daemon::Message::unpack(body).packed() == body, "a message is passed on as it is"); });
}

// It goes on after a frame that would end a connection, so that one input can try several.
void take_frames(std::string_view bytes) {
  Side<&Segment::inputs, &Segment::decisions> machine;
  Side<&Segment::decisions, &Segment::inputs> leader;
  for (std::optional<cluster::Frame> frame;
       is_accepted([&] { frame = cluster::first_frame(bytes); }) && frame;) {
    const size_t size = sizeof frame->head + frame->body.size();
    require(size <= bytes.size() && frame->body.size() == frame->head.bytes, "a frame is whole");
    require(!cluster::first_frame(bytes.substr(0, size - 1)), "a part of a frame is none");
    bytes.remove_prefix(size);
    const std::vector<char> alone(frame->body.begin(),
                                  frame->body.end());  // So that reading on is an overrun.
    const std::string_view body(alone.data(), alone.size());
    switch (frame->head.kind) {
      case FrameKind::kRings:
        machine.take(body);
        leader.take(body);
        break;
      case FrameKind::kStatus: take_pages(body); break;
      case FrameKind::kVouch: take_vouch(body); break;
      default: take_message(body);
    }
  }
}

std::string log_of(const cluster::Pages& pages) {
  std::string changes;
  for (const auto& [number, page] : pages) cluster::log_changes(changes, number, {}, page);
  return changes;
}

void take_page_log(std::string_view changes) {
  cluster::Pages pages;
  if (!cluster::apply_changes(changes, pages)) return;
  cluster::Pages again;
  require(cluster::apply_changes(log_of(pages), again) && again == pages, "pages come back from their log");
}

std::string frame_of(FrameKind kind, const std::string& body) {
  return bytes_of(cluster::FrameHead{kind, static_cast<uint32_t>(body.size()), 0, {}}) + body;
}

std::string progress_of(uint32_t shard, uint32_t slots, uint32_t closure = 0) {
  return bytes_of(cluster::RingProgress{shard, slots, kFirstPosition + 1, closure}) +
         std::string(slots * sizeof(shm::InputSlot), 's');
}

std::string pages_of_a_file() {
  constexpr size_t kBytes = kCopyWords * sizeof(uint64_t);
  const shm::Descriptor file = shm::create_memfd("seed", kBytes);
  const std::shared_ptr<void> memory = shm::map_file(file, kBytes, shm::Access::kReadWrite);
  for (const size_t word : {size_t{0}, kCopyWords - 1})
    static_cast<uint64_t*>(memory.get())[word] = UINT64_MAX;
  std::string pages;
  cluster::FileMirror().add_changes(pages, file.get(), kBytes);
  return pages;
}

}  // namespace

void run(std::string_view input) {
  Script script(input);
  (script.take<char>() == kPageLog ? take_page_log : take_frames)(script.take_bytes(input.size()));
}

std::vector<std::string> seeds() {
  const std::string frames(1, kFrames);
  const std::string wrapping = frame_of(FrameKind::kRings, progress_of(1, 60));
  cluster::Pages pages{{0, {}}, {7, {1, 2, 3}}};
  pages[7].back() = 4;
  return {frames + frame_of(FrameKind::kRings, progress_of(0, 1) + progress_of(1, 0, 2)),
          frames + wrapping + wrapping,
          frames + frame_of(FrameKind::kStatus, pages_of_a_file()),
          frames + frame_of(FrameKind::kVouch, bytes_of(std::array<uint64_t, 5>{1, 1, 2, 9, 2})),
          frames + frame_of(FrameKind::kPing, "") +
              frame_of(FrameKind::kReply, daemon::Message::refusal(shm::Refusal::kNoLeader, "no").packed()),
          std::string(1, kPageLog) + log_of(pages)};
}

}  // namespace agentgpu::fuzz
