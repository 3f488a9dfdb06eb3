// The Python extension, built once for each back end under the name JK_MODULE.
#include <Python.h>

#include "common/call.h"

namespace {

// The widest instruction set that this processor and its operating system support.
const char* BestInstructionSet() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return "avx512";
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return "avx2";
#endif
  return "baseline";
}

// Each of these returns null, with Python's exception set, if it fails.
PyObject* OpNames() {
  PyObject* names = PyList_New(0);
  for (const auto& entry : jk::Handlers()) {
    if (!names) break;
    PyObject* name = PyUnicode_FromString(entry.first.c_str());
    if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
    Py_XDECREF(name);
  }
  return names;
}

PyObject* ConstantsByName() {
  PyObject* constants = PyDict_New();
  for (const auto& [name, value] : jk::Constants()) {
    if (!constants) break;
    PyObject* number = PyLong_FromLongLong(value);
    if (!number || PyDict_SetItemString(constants, name.c_str(), number) < 0) Py_CLEAR(constants);
    Py_XDECREF(number);
  }
  return constants;
}

int Fill(PyObject* module) {
  const auto add = [&](const char* name, PyObject* value) {
    const bool added = PyModule_AddObjectRef(module, name, value) == 0;
    Py_XDECREF(value);
    return added;
  };
#if defined(JK_CUDA_MAJOR)  // The version of the CUDA runtime that is linked in.
  if (!add("cuda_major", PyLong_FromLong(JK_CUDA_MAJOR))) return -1;
#endif
  const auto [major, minor] = jk::XlaFfiVersion();
  const bool filled = add("ops", OpNames()) && add("constants", ConstantsByName()) &&
                      add("handler", PyCapsule_New(jk::XlaEntryPoint(), nullptr, nullptr)) &&
                      add("ffi_version", Py_BuildValue("ii", major, minor)) &&
                      add("best_instruction_set", PyUnicode_FromString(BestInstructionSet()));
  return filled ? 0 : -1;
}

}  // namespace

// The extra level expands JK_MODULE before it is pasted.
#define JK_PASTE(a, b) a##b
#define JK_INIT_FUNCTION(name) JK_PASTE(PyInit_, name)

PyMODINIT_FUNC JK_INIT_FUNCTION(JK_MODULE)() {
  static PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(Fill)}, {}};
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "jaxkernels", nullptr, 0, nullptr, slots};
  return PyModuleDef_Init(&definition);
}
