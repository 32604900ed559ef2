// Lets calls that are plainly PyTorch's reach its kernel without passing through Python.
//
// A Python kernel costs a call some tens of microseconds, which a small model cannot afford. So a
// gate stands in front of each. _gate.py compiles this against the PyTorch that is installed, and
// calls it through ctypes.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_convolution_compositeexplicitautograd_dispatch.h>
#include <torch/library.h>

#include <atomic>
#include <memory>
#include <optional>

namespace {

// As in _routing.py.
enum Mode { OFF, WHERE_FASTER, ALWAYS };
enum Work { PRODUCT, ATTENTION, CONVOLUTION };
enum Reason { NOT_FLOAT32, TOO_SMALL, REASONS };

std::atomic<int> mode;

struct Gate {
  c10::OperatorHandle op;
  c10::DispatchKey key;
  Work work;
  // Where the two arguments that size the work start.
  size_t first;
  double least_work;
  c10::SafeKernelFunction pytorch;
  std::optional<c10::SafeKernelFunction> python;
  std::optional<torch::Library> library;
  std::atomic<int64_t> counts[REASONS] = {};

  // The multiply-adds, at a stride of one.
  double most_work(const at::Tensor& a, const at::Tensor& b) const {
    if (a.numel() == 0 || a.dim() < 2 || b.dim() < 2) return least_work;
    const double elements = a.numel();
    if (work == CONVOLUTION) return elements / a.size(1) * b.numel();
    return elements * b.size(work == PRODUCT ? -1 : -2);
  }

  // Only one in `sparseness` of the work is done.
  bool is_for_pytorch(const at::Tensor& a, const at::Tensor& b, double sparseness = 1) {
    const int now = mode.load(std::memory_order_relaxed);
    if (now == OFF) return true;
    const bool is_float = a.scalar_type() == at::kFloat;
    if (is_float && (now == ALWAYS || most_work(a, b) >= least_work * sparseness)) return false;
    counts[is_float ? TOO_SMALL : NOT_FLOAT32].fetch_add(1, std::memory_order_relaxed);
    return true;
  }
};

struct Kernel final : c10::OperatorKernel {
  Gate& gate;

  explicit Kernel(Gate& gate) : gate(gate) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const auto arguments = stack->end() - op.schema().arguments().size() + gate.first;
    const bool is_theirs = gate.is_for_pytorch(arguments[0].toTensor(), arguments[1].toTensor());
    (is_theirs ? gate.pytorch : *gate.python).callBoxed(op, keys, stack);
  }
};

// `_convolution` has so many arguments that boxing them would cost a small model 3% of its time.
Gate* of_convolution;
using Steps = c10::SymIntArrayRef;

at::Tensor convolution(c10::DispatchKeySet keys, const at::Tensor& x, const at::Tensor& w,
                       const std::optional<at::Tensor>& bias, Steps stride, Steps padding,
                       Steps dilation, bool transposed, Steps output_padding, c10::SymInt groups,
                       bool benchmark, bool deterministic, bool cudnn, bool tf32) {
  const auto call = [&](auto function) {
    return function(x, w, bias, stride, padding, dilation, transposed, output_padding, groups,
                    benchmark, deterministic, cudnn, tf32);
  };
  double sparseness = 1;
  for (const c10::SymInt& step : stride) sparseness *= step.maybe_as_int().value_or(1);
  if (of_convolution->is_for_pytorch(x, w, sparseness)) {
    return call(at::compositeexplicitautograd::_convolution_symint);
  }
  auto stack = call([](const auto&... all) { return torch::jit::Stack{c10::IValue(all)...}; });
  of_convolution->python->callBoxed(of_convolution->op, keys, &stack);
  return stack[0].toTensor();
}

}  // namespace

// The caller has just looked up the operation and the key, so nothing here throws.
extern "C" {

void set_mode(int now) { mode = now; }

// Call this before the Python kernel is registered.
void* new_gate(const char* name, const char* overload, const char* key_name, int work, int first,
               double least_work) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  const auto key = c10::parseDispatchKey(key_name);
  return new Gate{
      op, key, Work(work), size_t(first), least_work, op.getComputedKernelForDispatchKey(key)};
}

// Call this after it.
void install(Gate* gate) {
  gate->python.emplace(gate->op.getComputedKernelForDispatchKey(gate->key));
  gate->library.emplace(torch::Library::IMPL, "aten", gate->key, __FILE__, __LINE__);
  const std::string name = c10::toString(gate->op.operator_name());
  if (name == "aten::_convolution") {
    of_convolution = gate;
    gate->library->impl(name.c_str(), TORCH_FN(convolution));
  } else {
    auto kernel = std::make_unique<Kernel>(*gate);
    gate->library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
}

// The calls since the last time.
int64_t take_count(Gate* gate, int reason) { return gate->counts[reason].exchange(0); }

void delete_gate(Gate* gate) { delete gate; }
}
