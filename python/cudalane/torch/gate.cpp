// Lets calls that are plainly PyTorch's reach its kernel without passing through Python.
//
// A Python kernel costs a call some tens of microseconds, which a small model cannot afford. So a
// gate stands in front of each. _gate.py compiles this against the PyTorch that is installed, and
// calls it through ctypes.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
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

  // It may be more than the multiply-adds, and is never less.
  double most_work(const at::Tensor& a, const at::Tensor& b) const {
    if (a.numel() == 0 || a.dim() < 2 || b.dim() < 2) return least_work;
    const double elements = a.numel();
    if (work == CONVOLUTION) return elements / a.size(1) * b.numel();
    return elements * b.size(work == PRODUCT ? -1 : -2);
  }

  bool is_for_pytorch(const torch::jit::Stack& stack) {
    const int now = mode.load(std::memory_order_relaxed);
    if (now == OFF) return true;
    const auto arguments = stack.end() - op.schema().arguments().size() + first;
    const at::Tensor &a = arguments[0].toTensor(), &b = arguments[1].toTensor();
    const bool is_float = a.scalar_type() == at::kFloat;
    if (is_float && (now == ALWAYS || most_work(a, b) >= least_work)) return false;
    counts[is_float ? TOO_SMALL : NOT_FLOAT32].fetch_add(1, std::memory_order_relaxed);
    return true;
  }
};

struct Kernel final : c10::OperatorKernel {
  Gate& gate;

  explicit Kernel(Gate& gate) : gate(gate) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    (gate.is_for_pytorch(*stack) ? gate.pytorch : *gate.python).callBoxed(op, keys, stack);
  }
};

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
  auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(*gate));
  gate->library->impl(c10::toString(gate->op.operator_name()).c_str(), std::move(kernel));
}

// The calls since the last time.
int64_t take_count(Gate* gate, int reason) { return gate->counts[reason].exchange(0); }

void delete_gate(Gate* gate) { delete gate; }
}
