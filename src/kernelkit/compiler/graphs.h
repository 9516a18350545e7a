// Launches that keep coming back with the same addresses become one CUDA graph, which costs the host about one launch.
// The driver is looked up at run time, so this compiles without CUDA.
#include <dlfcn.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <chrono>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

// From Python's stable ABI, so that its headers need not be installed.
extern "C" int PyGILState_Ensure();
extern "C" void PyGILState_Release(int);

// Each function returns 0 for success. A handle is a stream, a graph or an instantiated graph.
struct Driver {
  using Handle = void*;
  static constexpr int NON_BLOCKING = 1, RELAXED = 2;

  int (*cuStreamCreate)(Handle*, unsigned);
  int (*cuStreamDestroy_v2)(Handle);
  int (*cuStreamIsCapturing)(Handle, int*);
  int (*cuStreamBeginCapture_v2)(Handle, int);
  int (*cuStreamEndCapture)(Handle, Handle*);
  int (*cuThreadExchangeStreamCaptureMode)(int*);
  int (*cuGraphInstantiateWithFlags)(Handle*, Handle, unsigned long long);
  int (*cuGraphLaunch)(Handle, Handle);
  int (*cuGraphDestroy)(Handle);
  int (*cuGraphExecDestroy)(Handle);
  bool whole = true;

  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name) whole = whole && library && (name = reinterpret_cast<decltype(name)>(dlsym(library, #name)))
    FIND(cuStreamCreate);
    FIND(cuStreamDestroy_v2);
    FIND(cuStreamIsCapturing);
    FIND(cuStreamBeginCapture_v2);
    FIND(cuStreamEndCapture);
    FIND(cuThreadExchangeStreamCaptureMode);
    FIND(cuGraphInstantiateWithFlags);
    FIND(cuGraphLaunch);
    FIND(cuGraphDestroy);
    FIND(cuGraphExecDestroy);
#undef FIND
  }
};

inline const Driver& cuda() {
  static const Driver driver;
  return driver;
}

// While one lives, this thread's calls to the driver cannot spoil a capture that the user has begun.
class Relaxed {
  int mode = Driver::RELAXED;

 public:
  Relaxed() { cuda().cuThreadExchangeStreamCaptureMode(&mode); }
  ~Relaxed() { cuda().cuThreadExchangeStreamCaptureMode(&mode); }
};

// Synchronizing the device is an error during any capture. While one of these lives, no other Python thread can begin
// to; the pause lets one that has just given up the GIL reach the driver first.
class Alone {
  const int state = PyGILState_Ensure();

 public:
  Alone() { std::this_thread::sleep_for(std::chrono::microseconds(200)); }
  ~Alone() { PyGILState_Release(state); }
};

class Graphs {
 public:
  using Key = std::vector<uintptr_t>;

  // Whether a graph went to the current stream in place of `launches`, which depend on nothing but the `addresses`.
  template <class Launches>
  bool launch(const Key& addresses, int device, const Launches& launches) {
    Driver::Handle stream = TVMFFIEnvGetStream(kDLCUDA, device);
    int capturing;
    if (!cuda().whole || cuda().cuStreamIsCapturing(stream, &capturing) || capturing) return false;
    std::lock_guard lock(mutex);
    if (seen.size() >= MOST && !seen.count(addresses)) seen.clear();
    Entry& entry = seen[addresses];
    if (entry.calls < PATIENCE && ++entry.calls == PATIENCE) entry.graph = capture(device, launches);
    return entry.graph && !cuda().cuGraphLaunch(entry.graph, stream);
  }

 private:
  static constexpr int PATIENCE = 32;  // By then the launches have cost about what making a graph does.
  static constexpr size_t MOST = 256;

  struct Entry {
    int calls = 0;
    Driver::Handle graph = nullptr;

    ~Entry() {
      if (!graph) return;
      Relaxed relaxed;
      cuda().cuGraphExecDestroy(graph);  // The driver frees one that is in flight when it has finished.
    }
  };

  // On a stream of its own: the default stream cannot be captured, and other threads may be using the current one.
  template <class Launches>
  static Driver::Handle capture(int device, const Launches& launches) {
    Alone alone;
    Relaxed relaxed;
    Driver::Handle own, current, graph = nullptr, instance = nullptr;
    if (cuda().cuStreamCreate(&own, Driver::NON_BLOCKING)) return nullptr;
    if (!cuda().cuStreamBeginCapture_v2(own, Driver::RELAXED)) {
      TVMFFIEnvSetStream(kDLCUDA, device, own, &current);
      const bool launched = !launches();
      TVMFFIEnvSetStream(kDLCUDA, device, current, nullptr);
      const bool ended = !cuda().cuStreamEndCapture(own, &graph);
      if (launched && ended && cuda().cuGraphInstantiateWithFlags(&instance, graph, 0)) instance = nullptr;
      if (graph) cuda().cuGraphDestroy(graph);
    }
    cuda().cuStreamDestroy_v2(own);
    return instance;
  }

  std::mutex mutex;
  std::map<Key, Entry> seen;
};
