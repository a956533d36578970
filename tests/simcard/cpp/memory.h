// The card's memory and pinned host memory. Both are plain host bytes, handed out full of NaN.
#pragma once
#include <c10/core/Allocator.h>

#include <cstring>
#include <map>
#include <set>
#include <unordered_map>

#include "streams.h"

namespace simcard {

constexpr int64_t kAlignment = 512;
constexpr int64_t kMostCached = 256 << 20;

// Python reads and writes these in place, as `simcard.memory`.
struct Figures {
  int64_t used = 0, peak = 0, capacity = 1LL << 62, serial = 0, cached = 0, pinned = 0;
};

// A kernel, named by its stream and its number there.
struct Use {
  int64_t stream = 0, tick = 0;
};

struct Block {
  int64_t size = 0, pool = 0, stream = 0;
  int64_t serial = 0;  // This numbers the allocation that holds the block, and is 0 while it is free.
  // The uses outlast a free, because the next owner may race with the last one's kernels.
  Use write;
  std::map<int64_t, int64_t> reads;
};

inline Figures figures;
inline auto& blocks = *new std::unordered_map<void*, Block>;
inline auto& free_blocks = *new std::map<std::array<int64_t, 3>, std::vector<void*>>;  // by pool, stream and size
inline auto& live_pools = *new std::set<int64_t>;
inline auto& failing_serials = *new std::set<int64_t>;
inline auto& pinned_ranges = *new std::map<int64_t, int64_t>;

// Returns the free blocks to the system, except those that a graph's pool still holds.
inline void trim() {
  Lock lock(mutex);
  std::erase_if(free_blocks, [](const auto& entry) {
    if (live_pools.count(entry.first[0])) return false;
    for (void* address : entry.second) {
      blocks.erase(address);
      std::free(address);
    }
    return true;
  });
  figures.cached = 0;
}

inline void count_as_free(const Block& block) {
  figures.used -= block.size;
  figures.cached += block.size;
}

inline void give_back(void* address) {
  if (!address) return;
  Lock lock(mutex);
  Block& block = blocks.at(address);
  block.serial = 0;
  if (!live_pools.count(block.pool)) count_as_free(block);
  free_blocks[{block.pool, block.stream, block.size}].push_back(address);
}

inline void drop_pool(int64_t pool) {
  Lock lock(mutex);
  for (auto& [address, block] : blocks)
    if (block.pool == pool && !block.serial) count_as_free(block);
  live_pools.erase(pool);
}

// Like torch's caching allocator, it reuses a freed block at once on the same stream.
struct CardAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, nullptr, give_back, kCard};
    Lock lock(mutex);
    if (figures.cached > kMostCached) trim();
    int64_t size = (bytes + kAlignment - 1) / kAlignment * kAlignment, pool = streams[current_stream].pool;
    auto& reusable = free_blocks[{pool, current_stream, size}];
    int64_t growth = pool && !reusable.empty() ? 0 : size;
    bool fails = failing_serials.erase(++figures.serial) || figures.used + growth > figures.capacity;
    TORCH_CHECK_WITH(OutOfMemoryError, !fails, "CUDA out of memory. Tried to allocate ", size,
                     " bytes. GPU 0 (simulated) holds ", figures.used, " of ", figures.capacity, ".");
    void* address = reusable.empty() ? std::aligned_alloc(kAlignment, size) : reusable.back();
    TORCH_CHECK(address, "The host has no memory left for the simulated card.");
    if (!reusable.empty()) {
      reusable.pop_back();
      if (!pool) figures.cached -= size;
    }
    Block& block = blocks[address];
    block.size = size, block.pool = pool, block.stream = current_stream, block.serial = figures.serial;
    figures.used += growth;
    figures.peak = std::max(figures.peak, figures.used);
    // A block that a pool reuses may hold another graph's results, which a capture leaves alone.
    if (growth) std::memset(address, 0xFF, size);
    return {address, address, give_back, kCard};
  }
  c10::DeleterFnPtr raw_deleter() const override { return give_back; }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

inline void pin(int64_t address, int64_t bytes) {
  Lock lock(mutex);
  pinned_ranges[address] = bytes;
  figures.pinned += bytes;
}

inline void unpin(int64_t address) {
  Lock lock(mutex);
  if (auto range = pinned_ranges.extract(address)) figures.pinned -= range.mapped();
}

inline bool is_pinned(int64_t address) {
  Lock lock(mutex);
  auto after = pinned_ranges.upper_bound(address);
  return after != pinned_ranges.begin() && address < std::prev(after)->first + std::prev(after)->second;
}

// torch keeps a pinned block until its copies are done. Here a copy in flight holds on to its tensor instead.
struct PinnedAllocator : c10::Allocator {
  static void release(void* address) {
    unpin(reinterpret_cast<int64_t>(address));
    std::free(address);
  }
  c10::DataPtr allocate(size_t bytes) override {
    void* address = std::aligned_alloc(64, bytes / 64 * 64 + 64);
    TORCH_CHECK(address, "The host has no memory left to pin.");
    std::memset(address, 0xFF, bytes);
    pin(reinterpret_cast<int64_t>(address), bytes);
    return {address, address, release, c10::Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

inline CardAllocator card_allocator;
inline PinnedAllocator pinned_allocator;

// Notes that the current stream's latest kernel uses this block. Returns a stream that it races with, or -1.
inline int64_t note_use(void* address, bool writes) {
  Lock lock(mutex);
  auto found = blocks.find(address);
  if (found == blocks.end()) return -1;
  Block& block = found->second;
  const Clock& known = streams[current_stream].clock;
  int64_t rival = known[block.write.stream] < block.write.tick ? block.write.stream : -1;
  if (writes) {
    for (auto [stream, tick] : block.reads)
      if (known[stream] < tick) rival = stream;
    block.write = {current_stream, known[current_stream]};
    block.reads.clear();
  } else {
    block.reads[current_stream] = known[current_stream];
  }
  return rival;
}

}  // namespace simcard
