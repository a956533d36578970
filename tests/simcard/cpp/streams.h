// Streams and events. Work runs at once, so order is only bookkept: each stream counts its own kernels, and its
// clock says how many of every other stream's kernels it has waited for. The host has such a clock too.
#pragma once
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <mutex>

namespace simcard {

constexpr int kStreams = 64;  // Stream 0 is the default stream.
const c10::Device kCard(c10::kCUDA, 0);
using Clock = std::array<int64_t, kStreams>;
using Lock = std::lock_guard<std::recursive_mutex>;

struct Event {
  Clock clock{};
  int64_t capture = 0;
};

struct StreamState {
  Clock clock{};
  int64_t capture = 0;  // This numbers the graph that is being captured, if there is one.
  int64_t pool = 0;     // That graph allocates from this pool.
};

// Tensors are still freed while the process exits, so shared state is never destroyed.
inline auto& mutex = *new std::recursive_mutex;
inline StreamState streams[kStreams];
inline Clock host_clock{};
inline bool capturing = false;
inline thread_local int64_t current_stream = 0;

inline void join(Clock& waiter, const Clock& awaited) {
  for (int i = 0; i < kStreams; i++) waiter[i] = std::max(waiter[i], awaited[i]);
}

inline int64_t new_stream() {
  static int64_t made = 0;
  Lock lock(mutex);
  return 1 + made++ % (kStreams - 1);
}

// Queues a kernel on the current stream and returns its number there.
inline int64_t tick() {
  Lock lock(mutex);
  Clock& clock = streams[current_stream].clock;
  join(clock, host_clock);
  return ++clock[current_stream];
}

inline void record_event(Event& event, int64_t stream) {
  Lock lock(mutex);
  event = {streams[stream].clock, streams[stream].capture};
}

// Returns CUDA's message if it would refuse this wait.
inline const char* wait_for_event(const Event& event, int64_t stream) {
  Lock lock(mutex);
  if (event.capture && !streams[stream].capture)
    return "CUDA error: operation would make the legacy stream depend on a capturing blocking stream";
  if (!event.capture && streams[stream].capture)
    return "CUDA error: dependency created on uncaptured work in another stream";
  join(streams[stream].clock, event.clock);
  return nullptr;
}

// Lets the host wait for one stream, or for all of them if `stream` is negative.
inline void synchronize(int64_t stream) {
  Lock lock(mutex);
  for (int i = 0; i < kStreams; i++)
    if (stream < 0 || stream == i) join(host_clock, streams[i].clock);
}

// Autograd orders its streams through this interface.
struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;
  static Stream numbered(int64_t id) { return Stream(Stream::UNSAFE, kCard, id); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kCard; }
  Device exchangeDevice(Device) const override { return kCard; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}

  Stream getStream(Device) const override { return numbered(current_stream); }
  Stream getDefaultStream(Device) const override { return numbered(0); }
  Stream getNewStream(Device, int) const override { return numbered(new_stream()); }
  Stream exchangeStream(Stream next) const override { return numbered(std::exchange(current_stream, next.id())); }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream& stream) const override { synchronize(stream.id()); }
  void synchronizeDevice(const c10::DeviceIndex) const override { synchronize(-1); }

  void record(void** event, const Stream& stream, const c10::DeviceIndex, const c10::EventFlag) const override {
    if (!*event) *event = new Event;
    record_event(*static_cast<Event*>(*event), stream.id());
  }
  void block(void* event, const Stream& stream) const override {
    const char* refusal = event ? wait_for_event(*static_cast<Event*>(event), stream.id()) : nullptr;
    TORCH_CHECK(!refusal, refusal);
  }
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void* event) const override {
    Lock lock(mutex);
    if (event) join(host_clock, static_cast<Event*>(event)->clock);
  }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
};

}  // namespace simcard
