// Calls a program with views of the given tensors, which torch would take over a microsecond each to make.
//
// The arguments are the program, a list of integers, and values. The list has an entry for each of the program's
// parameters: the value that it gets, and then a rank with that many sizes and strides, or -1 for a scalar.
#include <tvm/ffi/c_api.h>

#include <vector>

extern "C" int __tvm_ffi_call_with_views(void*, const TVMFFIAny* args, int32_t, TVMFFIAny* result) {
  const TVMFFIShapeCell* list = TVMFFIShapeGetCellPtr(args[1].v_obj);
  std::vector<TVMFFIAny> passed;
  std::vector<DLTensor> views;
  passed.reserve(list->size / 2);
  views.reserve(list->size / 2);  // So that no view moves.
  for (int64_t* word = const_cast<int64_t*>(list->data); word < list->data + list->size;) {
    TVMFFIAny& value = passed.emplace_back(args[2 + *word++]);
    const int64_t rank = *word++;
    if (rank < 0) continue;
    DLTensor& view = views.emplace_back(value.type_index == kTVMFFITensor ? *TVMFFITensorGetDLTensorPtr(value.v_obj)
                                                                          : *static_cast<DLTensor*>(value.v_ptr));
    view.ndim = rank;
    view.shape = word;
    view.strides = word + rank;
    word += 2 * rank;
    value.type_index = kTVMFFIDLTensorPtr;
    value.v_ptr = &view;
  }
  return TVMFFIFunctionCall(args[0].v_obj, passed.data(), passed.size(), result);
}
