// The scheduler is written once, as sections between barriers, over a Team of lanes. All lanes run the
// code outside the sections, so that code may only look at what a section returned, or at a
// variable that the next section leaves alone.
//
// Sections. Each ends in a barrier.
//   one(f)                     one lane calls f()
//   each(n, f)                 f(i) for every i < n, in any order or all at once
//   pipeline(n, early, late)   each(n, late), with early(i) some time before late(i) if the team prefetches
//   strips(n, f)               f(first, count) over runs of up to kStrip items
//   decide(f)                  one lane calls f(), and every lane gets the result, of four bytes at most
//   agree(f)                   returns f(), which reads shared variables, the same to every lane
//
// aside(f) is no section: one lane calls f() before it joins the next one.
//
// Between narrow(is_little) and widen(), sections are run only by the lanes to which the first returned true.
// There `copy`, `chain` and `group` take at most kFewSteps items.
//
// A team of many lanes also has the section copy(n, target, source), for the slots `target(i) = *source(i)`.
//
// Collectives, also sections.
//   scan(n, value, place)      place(i, sum of the values before i, value(i)); returns the total
//   chain(n, key, stays, link) link(i, previous) for each i that has earlier items with its key, if it stays.
//                              stays(i, rank) is asked with the number of those, and may first be with fewer
//   group(n, key, place, done) place(i, position), equal keys side by side; done(key, size) for each
//
// For a record that a lane has to itself:       load, which may copy it, and store, for a range of its bytes
// Within a section, for words that lanes share:  get, set, add, count, lower, raise, claim
// For words shared with a client or the host:   acquire, acquire_change, release, release_both, peek, poke,
//                                               full_fence, release_fence, copy_out
// For the word that shards share:               peek, replace
// Besides: lowest_bit, find_tag, now_ns, prefetch, prefetch_to_write, and prefetch_own for the team's memory
// A team of one thread also has: copy_in, run_strip, kManyPorts
//
// Sizes: kSteps in a round, kWaves in a round, kStrip.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define AGENTGPU_LANE __device__ __forceinline__
#define AGENTGPU_RARE AGENTGPU_LANE
// For a lambda around compiled routes. With enough of those nvcc would call it, and need a stack.
#define AGENTGPU_INLINED __attribute__((always_inline))
#define AGENTGPU_UNROLL _Pragma("unroll")
#else
#define AGENTGPU_LANE inline
#define AGENTGPU_RARE __attribute__((noinline)) inline  // Leaves the registers to the common path.
#define AGENTGPU_INLINED
#define AGENTGPU_UNROLL _Pragma("GCC unroll 32")
#endif

namespace agentgpu::device {

// `chain` passes over the items that have this key.
inline constexpr uint32_t kNoKey = UINT32_MAX;
// Keys of `group` have this many bits at most.
inline constexpr int kGroupKeyBits = 15;

// No team has larger rounds; the engine sizes its scratch memory by this.
inline constexpr uint32_t kStepsMax = 1024;
inline constexpr uint32_t kSerialWorkMax = 64;  // For one lane in one round, so that inputs hardly wait.
inline constexpr uint32_t kStripMax = 32;
inline constexpr uint32_t kFewSteps = 32;  // A warp has a lane for each.

// `find_tag` gives the place of the first equal one among this many, or else this number. They start a cache
// line.
inline constexpr uint32_t kTagsMax = 10;

// Such a team is one thread. Plain loops suit it, and it has to fetch ahead for itself.
template <typename Team>
concept TakesStrips = Team::kStrip >
1;

// Only such a team has these, and includes them: no kernel could hold their code.
template <typename Team>
class DirectStepper;
template <typename Team>
class EventRouter;
template <typename Team>
class SessionPrefetcher;
template <typename Team>
class IdlePorts;
template <typename Team>
class StripStepper;

}  // namespace agentgpu::device
