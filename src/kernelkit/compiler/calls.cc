// The parts of a warm call that would each cost Python a microsecond for every tensor.
#include <tvm/ffi/c_api.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

static const DLTensor& tensor(const TVMFFIAny& value) {
  return value.type_index == kTVMFFITensor ? *TVMFFITensorGetDLTensorPtr(value.v_obj)
                                           : *static_cast<DLTensor*>(value.v_ptr);
}

static uintptr_t address(const DLTensor& x) { return reinterpret_cast<uintptr_t>(x.data) + x.byte_offset; }

// A number costs less to return than text. None is given out twice, so forgetting the old ones only costs time.
static int64_t number(const std::string& text) {
  static std::mutex mutex;
  static std::unordered_map<std::string, int64_t> known;
  static int64_t given = 0;
  std::lock_guard lock(mutex);
  if (auto found = known.find(text); found != known.end()) return found->second;
  if (known.size() >= 1 << 16) known.clear();
  return known[text] = ++given;
}

// Takes an alignment, and then tensors or None. Two calls return the same number only if their tensors agree in dtype,
// device, shape, strides, address modulo the alignment, and in which of them have the same address.
extern "C" int __tvm_ffi_layouts(void*, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  static thread_local std::vector<int64_t> words;
  words.clear();
  for (int i = 1; i < count; i++) {
    if (args[i].type_index == kTVMFFINone) {
      words.push_back(-1);
      continue;
    }
    if (args[i].type_index != kTVMFFITensor && args[i].type_index != kTVMFFIDLTensorPtr) {
      TVMFFIErrorSetRaisedFromCStr("TypeError", "expected a tensor or None");
      return -1;
    }
    const DLTensor& x = tensor(args[i]);
    if (!x.data && std::find(x.shape, x.shape + x.ndim, 0) == x.shape + x.ndim) {
      TVMFFIErrorSetRaisedFromCStr("ValueError", "a tensor has no memory of its own, as under torch.func's transforms");
      return -1;
    }
    int first = 1;
    while (args[first].type_index == kTVMFFINone || address(tensor(args[first])) != address(x)) first++;
    words.insert(words.end(), {x.ndim, x.dtype.code, x.dtype.bits, x.dtype.lanes, x.device.device_type,
                               x.device.device_id, int64_t(address(x) % args[0].v_int64), first});
    words.insert(words.end(), x.shape, x.shape + x.ndim);
    if (x.strides) words.insert(words.end(), x.strides, x.strides + x.ndim);
  }
  result->type_index = kTVMFFIInt;
  result->v_int64 = number({reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)});
  return 0;
}

// Calls a program with views of the given tensors. It takes the program, a list of integers, and values. For each of
// the program's parameters, the list names a value, and then has a rank with its sizes and strides, or -1 for a scalar.
extern "C" int __tvm_ffi_call_with_views(void*, const TVMFFIAny* args, int32_t, TVMFFIAny* result) {
  const TVMFFIShapeCell* list = TVMFFIShapeGetCellPtr(args[1].v_obj);
  static thread_local std::vector<TVMFFIAny> passed;
  static thread_local std::vector<DLTensor> views;
  passed.clear();
  views.clear();
  views.reserve(list->size);  // So that no view moves.
  for (int64_t* word = const_cast<int64_t*>(list->data); word < list->data + list->size;) {
    TVMFFIAny& value = passed.emplace_back(args[2 + *word++]);
    const int64_t rank = *word++;
    if (rank < 0) continue;
    DLTensor& view = views.emplace_back(tensor(value));
    view.ndim = rank;
    view.shape = word;
    view.strides = word + rank;
    word += 2 * rank;
    value.type_index = kTVMFFIDLTensorPtr;
    value.v_ptr = &view;
  }
  return TVMFFIFunctionCall(args[0].v_obj, passed.data(), passed.size(), result);
}
