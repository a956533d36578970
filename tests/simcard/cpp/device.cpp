// Registers a "cuda" device with the CPU build of torch, and gives native.py its entry points.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/GeneratorImpl.h>
#include <torch/library.h>

#include "operators.h"

using namespace simcard;

namespace {

// Its state is a seed and an offset, as Philox's is. operators.py seeds the CPU's generator from the two.
struct CardGenerator : c10::GeneratorImpl {
  std::array<uint64_t, 2> state = {c10::default_rng_seed_val, 0};

  CardGenerator() : GeneratorImpl(kCard, kCardKeys) {}
  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state[0]; }
  uint64_t seed() override { return state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  void set_state(const c10::TensorImpl& bytes) override {
    TORCH_CHECK(bytes.numel() == sizeof(state), "RNG state is wrong size");
    std::memcpy(state.data(), bytes.data(), sizeof(state));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(state)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state.data(), sizeof(state));
    return bytes.getIntrusivePtr();
  }
  CardGenerator* clone_impl() const override {
    auto clone = new CardGenerator;
    clone->state = state;
    return clone;
  }
};

}  // namespace

namespace at {

// torch looks for these hooks once, which is why this library must be loaded before it.
struct SimulatedHooks : CUDAHooksInterface {
  SimulatedHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Device getDeviceFromPtr(void*) const override { return kCard; }
  bool isPinnedPtr(const void* address) const override { return simcard::is_pinned((int64_t)address); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &card_allocator; }
  Generator getNewGenerator(DeviceIndex) const override { return make_generator<CardGenerator>(); }
  const Generator& getDefaultGenerator(DeviceIndex) const override {
    static auto generator = make_generator<CardGenerator>();
    return generator;
  }
};
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, SimulatedHooks)

}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(c10::kCUDA, &card_allocator)

TORCH_LIBRARY(simcard, library) {
  library.def("host_view", host_view);
  library.def("touch", touch);
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", simcard::empty);
  library.impl("empty_strided", simcard::empty_strided);
  for (auto name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "resize_",
                    "is_set_to", "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<run_unchanged>());
}

extern "C" {

void sim_register(const char* name, int64_t in_python) {
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl(name, in_python ? torch::CppFunction::makeFromBoxedFunction<run_in_python>()
                               : torch::CppFunction::makeFromBoxedFunction<run>());
}
void sim_on_race(void (*report)(int64_t)) { report_race = report; }

int64_t sim_current_stream() { return current_stream; }
int64_t sim_exchange_stream(int64_t stream) { return std::exchange(current_stream, stream); }
int64_t sim_new_stream() { return new_stream(); }
void sim_synchronize(int64_t stream) { synchronize(stream); }

// Returns how many kernels of `stream` the `waiter` has waited for. A negative waiter is the host.
int64_t sim_awaited(int64_t waiter, int64_t stream) {
  Lock lock(mutex);
  return (waiter < 0 ? host_clock : streams[waiter].clock)[stream];
}

// Python owns the bytes of its events.
int64_t sim_event_size() { return sizeof(Event); }
void sim_record_event(Event* event, int64_t stream) { record_event(*event, stream); }
const char* sim_wait_for_event(Event* event, int64_t stream) { return wait_for_event(*event, stream); }
void sim_synchronize_event(Event* event) { Guard().synchronizeEvent(event); }

void sim_set_capture(int64_t capture, int64_t pool) {
  Lock lock(mutex);
  capturing = capture;
  streams[current_stream].capture = capture;
  streams[current_stream].pool = pool;
  if (pool) live_pools.insert(pool);
}
void sim_drop_pool(int64_t pool) { drop_pool(pool); }

int64_t sim_serial_of(void* address) {
  Lock lock(mutex);
  return blocks.count(address) ? blocks[address].serial : 0;
}
int64_t sim_pool_of(void* address) {
  Lock lock(mutex);
  return blocks.count(address) ? blocks[address].pool : 0;
}
int64_t sim_note_use(void* address, int64_t writes) { return note_use(address, writes); }

void sim_set_failing(int64_t serial, int64_t fails) {
  Lock lock(mutex);
  if (fails) failing_serials.insert(serial);
  else failing_serials.erase(serial);
}
void sim_trim() { trim(); }
Figures* sim_figures() { return &figures; }

void sim_pin(int64_t address, int64_t bytes) { pin(address, bytes); }
void sim_unpin(int64_t address) { unpin(address); }
int64_t sim_is_pinned(int64_t address) { return is_pinned(address); }

}  // extern "C"
