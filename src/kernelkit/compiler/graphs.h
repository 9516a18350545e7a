// Launches that keep meeting the same addresses become a CUDA graph, which costs the host less than one launch.
//
// A graph is built node by node, from what TileLang hands to the driver. Capturing a stream would be simpler, but any
// other thread that synchronized the device meanwhile would get an error.
#include <cuda/stubs/cuda.h>  // TileLang's, with its table of the driver's functions.
#include <dlfcn.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <map>
#include <mutex>
#include <vector>

using tvm::tl::cuda::CUDADriverAPI;

// The kernels that this thread launches while one lives, as a chain of nodes.
struct Chain {
  static inline thread_local Chain* current = nullptr;
  CUgraph graph = nullptr;
  CUgraphNode last = nullptr;
  int kernels = 0;

  Chain();
  ~Chain();
  void add(const CUlaunchConfig& config, CUfunction function, void** parameters, void** extra);
};

// Looked up at run time, so that this loads without CUDA.
struct Driver {
#define FUNCTIONS(_)                                                                                      \
  _(cuStreamIsCapturing) _(cuThreadExchangeStreamCaptureMode) _(cuGraphCreate) _(cuGraphAddKernelNode_v2) \
  _(cuGraphKernelNodeSetAttribute) _(cuGraphInstantiateWithFlags) _(cuGraphLaunch) _(cuGraphDestroy)      \
  _(cuGraphExecDestroy)
#define DECLARE(name) decltype(&::name) name = nullptr;
#define FIND(name) whole = whole && (name = reinterpret_cast<decltype(name)>(dlsym(library, #name)));
  FUNCTIONS(DECLARE)
  bool whole;

  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    void* stub = dlopen("libstub_cuda.so", RTLD_NOW | RTLD_NOLOAD);
    void* table = stub ? dlsym(stub, "_ZN3tvm2tl4cuda13CUDADriverAPI3getEv") : nullptr;
    whole = library && table;
    FUNCTIONS(FIND)
    if (whole) listen(*reinterpret_cast<decltype(&CUDADriverAPI::get)>(table)());
  }
#undef FUNCTIONS
#undef DECLARE
#undef FIND

 private:
  // Every launch still goes to the driver, unchanged.
  static void listen(CUDADriverAPI& table) {
    static const CUDADriverAPI real = table;
    table.cuLaunchKernelEx_ = [](const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
      if (Chain::current) Chain::current->add(*config, function, parameters, extra);
      return real.cuLaunchKernelEx_(config, function, parameters, extra);
    };
    table.cuLaunchKernel_ = [](CUfunction function, unsigned x, unsigned y, unsigned z, unsigned i, unsigned j,
                               unsigned k, unsigned shared, CUstream stream, void** parameters, void** extra) {
      if (Chain::current) Chain::current->add({x, y, z, i, j, k, shared}, function, parameters, extra);
      return real.cuLaunchKernel_(function, x, y, z, i, j, k, shared, stream, parameters, extra);
    };
  }
};

inline const Driver& driver() {
  static const Driver found;
  return found;
}

inline Chain::Chain() {
  if (!driver().cuGraphCreate(&graph, 0)) current = this;
}

inline Chain::~Chain() {
  if (current) driver().cuGraphDestroy(graph);
  current = nullptr;
}

// Only a node that the driver accepts whole counts. It waits for all of the one before, whatever the launch asks.
inline void Chain::add(const CUlaunchConfig& c, CUfunction function, void** parameters, void** extra) {
  const CUDA_KERNEL_NODE_PARAMS kernel{function,    c.gridDimX,  c.gridDimY,       c.gridDimZ, c.blockDimX,
                                       c.blockDimY, c.blockDimZ, c.sharedMemBytes, parameters, extra};
  CUgraphNode node;
  if (driver().cuGraphAddKernelNode_v2(&node, graph, last ? &last : nullptr, last != nullptr, &kernel)) return;
  last = node;
  for (const CUlaunchAttribute* a = c.attrs; a < c.attrs + c.numAttrs; a++) {
    if (a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) continue;
    if (driver().cuGraphKernelNodeSetAttribute(node, a->id, &a->value)) return;
  }
  kernels++;
}

// While one lives, this thread's calls to the driver cannot spoil a capture that the user has begun.
class Relaxed {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;

 public:
  Relaxed() { driver().cuThreadExchangeStreamCaptureMode(&mode); }
  ~Relaxed() { driver().cuThreadExchangeStreamCaptureMode(&mode); }
};

class Graphs {
 public:
  using Key = std::vector<uintptr_t>;

  explicit Graphs(int kernels) : kernels(kernels) {}

  // Does what `launches` does on the current stream. That is to launch the kernels, which depend only on `addresses`.
  template <class Launches>
  int launch(const Key& addresses, int device, const Launches& launches) {
    if (!kernels || !driver().whole) return launches();
    const auto stream = static_cast<CUstream>(TVMFFIEnvGetStream(kDLCUDA, device));
    CUstreamCaptureStatus capturing;
    if (driver().cuStreamIsCapturing(stream, &capturing) || capturing) return launches();
    std::lock_guard lock(mutex);
    if (seen.size() >= MOST && !seen.count(addresses)) seen.clear();
    Entry& entry = seen[addresses];
    if (entry.graph && !driver().cuGraphLaunch(entry.graph, stream)) return 0;
    if (++entry.calls != PATIENCE) return launches();
    Relaxed relaxed;
    Chain chain;
    const int status = launches();
    if (!status && chain.kernels == kernels && driver().cuGraphInstantiateWithFlags(&entry.graph, chain.graph, 0)) {
      entry.graph = nullptr;
    }
    return status;
  }

 private:
  static constexpr int64_t PATIENCE = 32;  // By then a graph would have saved about what making one costs.
  static constexpr size_t MOST = 256;

  struct Entry {
    int64_t calls = 0;
    CUgraphExec graph = nullptr;

    ~Entry() {
      if (!graph) return;
      Relaxed relaxed;
      driver().cuGraphExecDestroy(graph);  // The driver frees one that is in flight when it has finished.
    }
  };

  const int kernels;
  std::mutex mutex;
  std::map<Key, Entry> seen;
};
