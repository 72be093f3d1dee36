// What torch needs from C++ to accept a new device type: memory, a device guard and hooks.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/utils/pybind.h>

#include <cstring>
#include <map>
#include <mutex>

namespace {

constexpr auto kNpu = c10::DeviceType::PrivateUse1;
constexpr size_t kMapped = 1 << 20;  // from here on, pages that nothing touches cost nothing
thread_local c10::DeviceIndex current = 0;

struct Ledger {
  std::mutex lock;
  std::map<char*, size_t> live;
  std::vector<uintptr_t> freed;
  int64_t bytes = 0, peak = 0;
};
Ledger* ledgers = new Ledger[2];  // device, pinned

template <bool pinned>
struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    auto device = pinned ? c10::Device(c10::kCPU) : c10::Device(kNpu, current);
    if (!size) return {nullptr, device};
    void* data = size < kMapped
        ? memset(aligned_alloc(64, (size + 63) / 64 * 64), 0xFF, size)
        : mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK(data != MAP_FAILED, "virtual NPU: cannot map ", size, " bytes");
    auto& ledger = ledgers[pinned];
    std::lock_guard guard(ledger.lock);
    ledger.live[static_cast<char*>(data)] = size;
    ledger.peak = std::max(ledger.peak, ledger.bytes += size);
    return {data, data, &release, device};
  }
  static void release(void* data) {
    auto& ledger = ledgers[pinned];
    std::lock_guard guard(ledger.lock);
    size_t size = ledger.live.extract(static_cast<char*>(data)).mapped();
    ledger.bytes -= size;
    ledger.freed.push_back(reinterpret_cast<uintptr_t>(data));
    size < kMapped ? free(data) : void(munmap(data, size));
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
auto* device_memory = new Memory<false>;
auto* pinned_memory = new Memory<true>;

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kNpu> {
  c10::Device getDevice() const override { return {kNpu, current}; }
  c10::Device exchangeDevice(c10::Device to) const override { return {kNpu, std::exchange(current, to.index())}; }
  void setDevice(c10::Device to) const override { current = to.index(); }
  void uncheckedSetDevice(c10::Device to) const noexcept override { current = to.index(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 8; }
  c10::Stream getStream(c10::Device on) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, on); }
  c10::Stream exchangeStream(c10::Stream to) const noexcept override { return to; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    auto* at = static_cast<char*>(const_cast<void*>(data));
    std::lock_guard guard(ledgers[1].lock);
    auto after = ledgers[1].live.upper_bound(at);
    return after != ledgers[1].live.begin() && at < std::prev(after)->first + std::prev(after)->second;
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    c10::DeviceGuard guard(storage.device());
    auto fresh = device_memory->allocate(size);
    if (size && storage.nbytes()) memcpy(fresh.get(), storage.data(), std::min(size, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(fresh));
    storage.set_nbytes(size);
  }
};

// A CPU tensor on the same bytes. It keeps nothing alive.
at::Tensor host_view(const at::Tensor& tensor) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                       c10::DataPtr(tensor.storage().mutable_data(), c10::Device(c10::kCPU)));
  auto view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

at::Tensor empty(std::vector<int64_t> size, std::vector<int64_t> stride, at::ScalarType dtype, int index) {
  c10::DeviceGuard guard(c10::Device(kNpu, index < 0 ? current : index));
  return at::detail::empty_strided_generic(
      size, stride, device_memory, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), dtype);
}

// Autograd starts a thread for each device in a process's first backward, and never again, not even after a
// fork. So a process whose parent has run a backward must start them itself.
struct Autograd : torch::autograd::Engine {
  static void start_threads() {
    auto& engine = get_default_engine();
    engine.initialize_device_threads_pool();
    if ((engine.*&Autograd::device_ready_queues_).empty()) (engine.*&Autograd::start_device_threads)();
  }
};

void plug_in() {
  c10::SetAllocator(kNpu, device_memory);
  c10::impl::registerDeviceGuard(kNpu, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace

PYBIND11_MODULE(virtual_npu_backend, m) {
  m.def("plug_in", plug_in);
  m.def("start_autograd_threads", Autograd::start_threads, pybind11::call_guard<pybind11::gil_scoped_release>());
  m.def("host_view", host_view);
  m.def("empty", empty);
  m.def("current_device", [] { return int(current); });
  m.def("set_device", [](int index) { current = index; });
  m.def("allocated", [](bool pinned) { return std::pair(ledgers[pinned].bytes, ledgers[pinned].peak); });
  m.def("reset_peak", [] { ledgers[0].peak = ledgers[0].bytes; });
  m.def("take_freed", [](bool pinned) {
    std::lock_guard guard(ledgers[pinned].lock);
    return std::exchange(ledgers[pinned].freed, {});
  });
}
