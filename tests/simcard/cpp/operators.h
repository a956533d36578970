// Runs an operator as the CPU's kernel on the card's bytes. Anything with a rule of its own goes to operators.py.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"

namespace simcard {

// No tensor has this key, so operators.py can register its one kernel for every operator under it.
constexpr auto kPythonKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
const c10::DispatchKeySet kCardKeys(c10::DispatchKey::CUDA), kHostKeys(c10::DispatchKey::CPU);
inline void (*report_race)(int64_t rival) = nullptr;

inline at::Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                        std::optional<c10::Device>, std::optional<bool> pinned,
                        std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return at::detail::empty_generic(size, &card_allocator, kCardKeys, c10::dtype_or_default(dtype), format);
}

inline at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                                std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &card_allocator, kCardKeys, c10::dtype_or_default(dtype));
}

// Returns the same bytes as a CPU tensor, which does not keep them alive.
inline at::Tensor host_view(const at::Tensor& tensor) {
  c10::DataPtr bytes(tensor.storage().mutable_data(), c10::Device(c10::kCPU));
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(bytes),
                       c10::GetAllocator(c10::kCPU), /*resizable=*/true);
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kHostKeys, tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

inline void use(const at::Tensor& tensor, bool writes) {
  int64_t rival = note_use(tensor.storage().mutable_data(), writes);
  if (rival >= 0) report_race(rival);
}

// Queues a kernel that reads and writes these tensors, and returns its number on the current stream.
inline int64_t touch(at::TensorList reads, at::TensorList writes) {
  int64_t number = tick();
  for (const auto& tensor : reads) use(tensor, false);
  for (const auto& tensor : writes) use(tensor, true);
  return number;
}

// Returns a copy on the card, with the same strides, of a CPU kernel's result.
inline at::Tensor adopted(const at::Tensor& result) {
  auto tensor = empty_strided(result.sizes(), result.strides(), result.scalar_type(), {}, {}, {});
  if (tensor.numel()) std::memcpy(tensor.mutable_data_ptr(), result.const_data_ptr(), tensor.storage().nbytes());
  use(tensor, true);
  return tensor;
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

inline void run_in_python(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(kPythonKey, *stack);
}

// Views and resizes touch no values, so the CPU's code serves the card's tensors as it is.
inline void run_unchanged(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(kHostKeys, stack);
}

// The usual case has no host tensor, no list of tensors and no output that must first be resized.
inline bool is_usual(const c10::IValue& value, const c10::Argument& argument) {
  if (!value.isTensor()) return !value.isTensorList() && !value.isOptionalTensorList() && !value.isDevice();
  const at::Tensor& tensor = value.toTensor();
  if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return true;
  return tensor.is_cuda() && (tensor.numel() || !is_written(argument));
}

// Most operators take this path, which costs a tenth of the one through Python.
inline void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  size_t first = stack->size() - arguments.size();
  bool usual = !capturing && !op.hasTag(at::Tag::nondeterministic_seeded);
  for (size_t i = 0; usual && i < arguments.size(); i++) usual = is_usual((*stack)[first + i], arguments[i]);
  if (!usual) return run_in_python(op, stack);

  tick();
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 6> viewed;
  for (size_t i = 0; i < arguments.size(); i++) {
    c10::IValue& value = (*stack)[first + i];
    if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().is_cuda()) continue;
    use(value.toTensor(), is_written(arguments[i]));
    viewed.emplace_back(value.toTensor(), host_view(value.toTensor()));
    value = viewed.back().second;
  }
  op.redispatchBoxed(kHostKeys, stack);

  auto on_card = [&](const at::Tensor& result) {
    for (const auto& [tensor, view] : viewed) {
      if (!view.is_same(result)) continue;
      if (view.sizes() != tensor.sizes()) tensor.resize_(view.sizes()).copy_(view);
      return tensor;
    }
    return result.defined() ? adopted(result) : result;
  };
  for (size_t i = first; i < stack->size(); i++) {
    c10::IValue& value = (*stack)[i];
    if (value.isTensor()) {
      value = on_card(value.toTensor());
    } else if (value.isTensorList()) {
      auto results = value.toTensorVector();
      for (auto& result : results) result = on_card(result);
      value = results;
    }
  }
}

}  // namespace simcard
