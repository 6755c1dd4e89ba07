// Decides what it means when a file's intact blocks stop: its proper end, a torn tail, or damage.
#pragma once

#include <cstddef>

namespace agentgpu::journal {

// What lies where the next block should be.
enum class Stop {
  kEnd,
  kEndMark,
  kPartialHeader,    // At most a header's size, and not an end mark.
  kEndMarkAndBytes,  // The block that was to overwrite the mark lost its first sector.
  kBadBlock,
  kNoFirstBlock  // Any of those, right after the file's header. A file is named only once it has a block.
};

enum class Beyond {
  kNothing,
  kLaterHeader,  // Written only after what is missing was on disk, since one block is in flight at a time.
  kNextFile,     // It begins with the expected sequence number.
  kOtherFile     // It begins with another.
};

enum class Verdict { kWhole, kTornTail, kDamage };

constexpr Verdict judge(Stop stop, Beyond beyond) {
  using enum Verdict;
  // clang-format off
  constexpr Verdict kTable[6][4] = {
      //                  nothing    later header  next file  other file
      /* end */          {kWhole,    kDamage,      kWhole,    kDamage},
      /* mark */         {kWhole,    kDamage,      kWhole,    kDamage},
      /* partial */      {kTornTail, kDamage,      kWhole,    kDamage},
      /* mark, bytes */  {kTornTail, kDamage,      kDamage,   kDamage},
      /* bad block */    {kTornTail, kDamage,      kDamage,   kDamage},
      /* no first */     {kDamage,   kDamage,      kDamage,   kDamage}};
  // clang-format on
  return kTable[static_cast<size_t>(stop)][static_cast<size_t>(beyond)];
}

}  // namespace agentgpu::journal
