// hsdp_runtime._native: checks the arguments of the copies and runs them without the GIL.
//
// Tensors are read through their Python methods, so one binary serves every torch version. A copy returns
// False, having written nothing, unless it can handle every argument; Python then uses ATen.
#include <Python.h>

#include <memory>
#include <new>

#include "copies.h"

namespace hsdp {
namespace {

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

struct PythonError {};  // The Python exception is already set.

Owned own(PyObject* object) {
  if (!object) throw PythonError{};
  return Owned(object);
}

void require(bool condition, const char* message) {
  if (condition) return;
  PyErr_SetString(PyExc_ValueError, message);
  throw PythonError{};
}

size_t to_size(const Owned& number) {
  const size_t size = PyLong_AsSize_t(number.get());
  if (size == static_cast<size_t>(-1) && PyErr_Occurred()) throw PythonError{};
  return size;
}

Owned attribute(PyObject* object, const char* name) { return own(PyObject_GetAttrString(object, name)); }

// Looked up once at import, and kept for the life of the process like torch itself.
struct {
  PyObject *Tensor, *Parameter, *float32, *bfloat16, *float16;
  PyObject *dtype, *is_cpu, *is_contiguous, *is_neg, *is_conj, *numel, *data_ptr;
} torch;

void look_up_torch() {
  const Owned module = own(PyImport_ImportModule("torch"));
  torch.Tensor = attribute(module.get(), "Tensor").release();
  torch.Parameter = attribute(attribute(module.get(), "nn").get(), "Parameter").release();
  torch.float32 = attribute(module.get(), "float32").release();
  torch.bfloat16 = attribute(module.get(), "bfloat16").release();
  torch.float16 = attribute(module.get(), "float16").release();
  torch.dtype = own(PyUnicode_InternFromString("dtype")).release();
  torch.is_cpu = own(PyUnicode_InternFromString("is_cpu")).release();
  torch.is_contiguous = attribute(torch.Tensor, "is_contiguous").release();
  torch.is_neg = attribute(torch.Tensor, "is_neg").release();
  torch.is_conj = attribute(torch.Tensor, "is_conj").release();
  torch.numel = attribute(torch.Tensor, "numel").release();
  torch.data_ptr = attribute(torch.Tensor, "data_ptr").release();
}

Owned call(PyObject* method, PyObject* tensor) {
  return own(PyObject_CallFunctionObjArgs(method, tensor, nullptr));
}

// Fills `values` if the tensor's bytes are exactly its values, in host memory, and of `dtype` if given.
bool read(PyObject* tensor, Values& values, PyObject* dtype = nullptr) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
  if (type != torch.Tensor && type != torch.Parameter) return false;
  if (own(PyObject_GetAttr(tensor, torch.is_cpu)).get() != Py_True) return false;
  if (call(torch.is_contiguous, tensor).get() != Py_True) return false;
  if (call(torch.is_neg, tensor).get() != Py_False) return false;
  const Owned found = own(PyObject_GetAttr(tensor, torch.dtype));
  if (dtype && found.get() != dtype) return false;
  values.format = found.get() == torch.float32    ? Format::kFloat32
                  : found.get() == torch.bfloat16 ? Format::kBFloat16
                  : found.get() == torch.float16  ? Format::kFloat16
                                                  : Format::kOther;
  if (values.format == Format::kOther && call(torch.is_conj, tensor).get() != Py_False) return false;
  values.numel = to_size(call(torch.numel, tensor));
  values.data = reinterpret_cast<char*>(to_size(call(torch.data_ptr, tensor)));
  values.present = true;
  return values.data || values.numel == 0;  // A tensor can lack storage.
}

bool read_floats(PyObject* tensor, Values& values, size_t numel) {
  return read(tensor, values) && values.format != Format::kOther && values.numel == numel;
}

template <class Work>
PyObject* without_gil(Work work) {
  Py_BEGIN_ALLOW_THREADS
  work();
  Py_END_ALLOW_THREADS
  Py_RETURN_TRUE;
}

struct Plan {
  Layout layout;
  Owned dtype;
};
constexpr const char* kPlanName = "hsdp_runtime._native.Plan";

const Plan& to_plan(PyObject* capsule) {
  const auto* plan = static_cast<const Plan*>(PyCapsule_GetPointer(capsule, kPlanName));
  if (!plan) throw PythonError{};
  return *plan;
}

bool read_message(PyObject* tensor, Values& values, const Plan& plan) {
  return read(tensor, values, plan.dtype.get()) && values.numel == plan.layout.rows * plan.layout.width;
}

PyObject* make_plan(PyObject* const* args) {
  PyObject* source = args[0];
  const auto size = [&](const char* name) { return to_size(attribute(source, name)); };
  const auto entry = [&](const char* name, Py_ssize_t index) {
    return to_size(own(PySequence_GetItem(attribute(source, name).get(), index)));
  };
  auto plan = std::make_unique<Plan>();
  plan->dtype = attribute(source, "dtype");
  Layout& layout = plan->layout;
  layout = {to_size(attribute(plan->dtype.get(), "itemsize")), size("rows"), size("width"),
            size("used"), size("unpacked_numel"), {}};
  require(layout.rows > 0 && layout.width <= SIZE_MAX / layout.rows && layout.used <= layout.width,
          "the layout's rows are inconsistent");
  const Py_ssize_t count = PySequence_Size(attribute(source, "chunks").get());
  if (count < 0) throw PythonError{};
  for (Py_ssize_t i = 0; i < count; ++i) {
    const Place place{entry("numels", i), entry("chunks", i), entry("offsets", i), entry("starts", i)};
    require(place.offset <= layout.used && place.chunk <= layout.used - place.offset &&
                place.numel <= layout.rows * place.chunk && place.start <= layout.unpacked_numel &&
                layout.rows * place.chunk <= layout.unpacked_numel - place.start,
            "a tensor does not fit its place in the layout");
    layout.places.push_back(place);
  }
  Owned capsule = own(PyCapsule_New(plan.get(), kPlanName, [](PyObject* self) { delete &to_plan(self); }));
  plan.release();
  return capsule.release();
}

PyObject* run_unpack(PyObject* const* args) {
  const Plan& plan = to_plan(args[0]);
  Values message, unpacked;
  if (!read_message(args[1], message, plan) || !read(args[2], unpacked, plan.dtype.get()) ||
      unpacked.numel < plan.layout.unpacked_numel) {
    Py_RETURN_FALSE;
  }
  return without_gil([&] { unpack(plan.layout, message.data, unpacked.data); });
}

PyObject* run_pack(PyObject* const* args) {
  const Plan& plan = to_plan(args[0]);
  const Owned held = own(PySequence_Tuple(args[1]));  // Another thread may change a list meanwhile.
  const double scale = PyFloat_AsDouble(args[3]);
  if (PyErr_Occurred()) throw PythonError{};
  std::vector<Values> tensors(PyTuple_Size(held.get()));
  Values message;
  if (tensors.size() != plan.layout.places.size() || !read_message(args[2], message, plan) ||
      message.format == Format::kOther) {
    Py_RETURN_FALSE;
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    PyObject* tensor = PyTuple_GetItem(held.get(), i);
    if (tensor != Py_None && !read_floats(tensor, tensors[i], plan.layout.places[i].numel)) Py_RETURN_FALSE;
  }
  return without_gil([&] { pack(plan.layout, tensors, message, static_cast<float>(scale)); });
}

PyObject* run_add(PyObject* const* args) {
  const Owned held = own(PySequence_Tuple(args[1]));
  std::vector<Values> parts(PyTuple_Size(held.get()));
  Values total;
  if (!read(args[0], total) || total.format == Format::kOther) Py_RETURN_FALSE;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (!read_floats(PyTuple_GetItem(held.get(), i), parts[i], total.numel)) Py_RETURN_FALSE;
  }
  return without_gil([&] { add(total, parts); });
}

// Keeps C++ exceptions from reaching the interpreter.
template <PyObject* (*Function)(PyObject* const*), Py_ssize_t Count>
PyObject* guarded(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != Count) return PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", Count, count);
  try {
    return Function(args);
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

template <PyObject* (*Function)(PyObject* const*), Py_ssize_t Count>
PyMethodDef method(const char* name) {
  const auto untyped = reinterpret_cast<void (*)()>(&guarded<Function, Count>);
  return {name, reinterpret_cast<PyCFunction>(untyped), METH_FASTCALL, nullptr};
}

PyMethodDef methods[] = {method<make_plan, 1>("plan"), method<run_unpack, 3>("unpack"),
                         method<run_pack, 4>("pack"), method<run_add, 2>("add"), {}};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "hsdp_runtime._native", "Fused copies for CPU tensors.", -1,
                          methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace hsdp

PyMODINIT_FUNC PyInit__native() {
  try {
    hsdp::look_up_torch();
  } catch (const hsdp::PythonError&) {
    return nullptr;
  }
  return PyModule_Create(&hsdp::definition);
}
