// Stands in for libcuda and libnvrtc, so that everything of snugfit's runs as it would on a card.
//
// A "cubin" is the source itself, which the C++ compiler builds when it is loaded. A stream does nothing until it is
// waited for, and then no more than it must, so a missing wait gives a wrong answer. Memory ends at a guard page.
// $CUDA_EMULATOR is the folder of this library and of `emulator.h`. $CUDA_EMULATOR_FAULT breaks something:
// `tensor` the matrix instructions, and `all` every kernel's loading.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "emulator.h"

void run_grid(const Entry& entry, Index grid, void* const* pointers);

namespace {

enum Status { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_IMAGE = 200, INVALID_CONTEXT = 201 };
constexpr size_t MEMORY = size_t(2) << 30, PAGE = 64 << 10;

using Work = std::vector<std::function<void()>>;
struct Stream {
    std::deque<std::function<void()>> waiting;
    size_t done = 0;
    Work* capture = nullptr;
};
struct Event {
    Stream* stream;
    size_t position;
};

std::mutex device;
std::map<char*, size_t> blocks;
size_t used;
int retained;
thread_local bool is_current;

#define ENTER \
    std::lock_guard<std::mutex> lock(device); \
    if (!is_current || !retained) return INVALID_CONTEXT

bool is_faulty(const char* what) {
    const char* fault = getenv("CUDA_EMULATOR_FAULT");
    return fault && !strcmp(fault, what);
}

int enqueue(Stream* stream, std::function<void()> work) {
    stream->capture ? stream->capture->push_back(work) : stream->waiting.push_back(work);
    return OK;
}

int run_until(Stream* stream, size_t position) {
    for (; stream->done < position; stream->done++) {
        stream->waiting.front()();
        stream->waiting.pop_front();
    }
    return OK;
}

bool is_allocated(char* start, size_t size) {
    auto block = blocks.upper_bound(start);
    return block != blocks.begin() && (--block, start + size <= block->first + block->second);
}

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

int allocate(char** out, size_t size) {
    ENTER;
    if (!size) return INVALID_VALUE;
    if (used + size > MEMORY) return OUT_OF_MEMORY;
    const size_t span = round_up(size, PAGE);
    char* start = (char*)mmap(nullptr, span + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start + span, PAGE, PROT_NONE);
    *out = start + span - round_up(size, 256);
    memset(*out, 0xee, size);
    used += blocks[*out] = size;
    return OK;
}

int release(char* start) {
    ENTER;
    if (!blocks.count(start)) return INVALID_VALUE;
    const size_t size = blocks[start], span = round_up(size, PAGE);
    munmap(start + round_up(size, 256) - span, span + PAGE);
    blocks.erase(start);
    used -= size;
    return OK;
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) { return *major = 0, *minor = 0, OK; }
int nvrtcCreateProgram(std::string** out, const char* source, const char*, int, void*, void*) {
    return *out = new std::string(source), OK;
}
int nvrtcCompileProgram(std::string*, int, void*) { return OK; }
int nvrtcGetProgramLogSize(std::string*, size_t* size) { return *size = 1, OK; }
int nvrtcGetProgramLog(std::string*, char* log) { return *log = 0, OK; }
int nvrtcGetCUBINSize(std::string* program, size_t* size) { return *size = program->size() + 1, OK; }
int nvrtcGetCUBIN(std::string* program, char* out) { return strcpy(out, program->c_str()), OK; }
int nvrtcDestroyProgram(std::string** program) { return delete *program, OK; }

int cuInit(unsigned) { return OK; }
int cuDriverGetVersion(int* version) { return *version = 12080, OK; }
int cuDeviceGetCount(int* count) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    return *count = !visible || *visible, OK;
}
int cuDeviceGet(int* out, int ordinal) { return *out = ordinal, OK; }
int cuDeviceGetName(char* name, int size, int) {
    const char* fault = getenv("CUDA_EMULATOR_FAULT");
    return snprintf(name, size, "Emulated card%s%s", fault ? " with a fault in " : "", fault ? fault : ""), OK;
}
// The major part of the compute capability is 8, and all else is zero.
int cuDeviceGetAttribute(int* out, int which, int) { return *out = which == 75 ? 8 : 0, OK; }
int cuDevicePrimaryCtxRetain(void** context, int) {
    std::lock_guard<std::mutex> lock(device);
    return retained++, *context = &retained, OK;
}
int cuDevicePrimaryCtxRelease_v2(int) {
    std::lock_guard<std::mutex> lock(device);
    if (--retained == 0 && used) fputs("emulated driver: memory was not freed\n", stderr), abort();
    return OK;
}
int cuCtxSetCurrent(void* context) { return is_current = context, OK; }

int cuMemGetInfo_v2(size_t* free, size_t* total) { ENTER; return *free = MEMORY - used, *total = MEMORY, OK; }
int cuMemAlloc_v2(char** out, size_t size) { return allocate(out, size); }
int cuMemHostAlloc(char** out, size_t size, unsigned) { return allocate(out, size); }
int cuMemFree_v2(char* start) { return release(start); }
int cuMemFreeHost(char* start) { return release(start); }
int cuMemcpyAsync(char* to, char* from, size_t size, Stream* stream) {
    ENTER;
    if (!is_allocated(to, size) || !is_allocated(from, size)) return INVALID_VALUE;
    return enqueue(stream, [=] { memcpy(to, from, size); });
}
int cuMemsetD8Async(char* to, unsigned char byte, size_t size, Stream* stream) {
    ENTER;
    return is_allocated(to, size) ? enqueue(stream, [=] { memset(to, byte, size); }) : INVALID_VALUE;
}

int cuStreamCreate(Stream** out, unsigned) { ENTER; return *out = new Stream, OK; }
int cuStreamSynchronize(Stream* stream) { ENTER; return run_until(stream, stream->done + stream->waiting.size()); }
int cuStreamDestroy_v2(Stream* stream) { ENTER; return delete stream, OK; }
int cuEventCreate(Event** out, unsigned) { ENTER; return *out = new Event{}, OK; }
int cuEventRecord(Event* event, Stream* stream) {
    ENTER;
    return *event = {stream, stream->done + stream->waiting.size()}, OK;
}
int cuEventSynchronize(Event* event) { ENTER; return event->stream ? run_until(event->stream, event->position) : OK; }
// A launch takes a millisecond.
int cuEventElapsedTime_v2(float* out, Event* start, Event* end) {
    ENTER;
    return *out = end->position - start->position, end->stream->done < end->position ? INVALID_VALUE : OK;
}
int cuEventDestroy_v2(Event* event) { ENTER; return delete event, OK; }

int cuStreamBeginCapture_v2(Stream* stream, int) { ENTER; return stream->capture = new Work, OK; }
int cuStreamEndCapture(Stream* stream, Work** graph) {
    ENTER;
    return *graph = stream->capture, stream->capture = nullptr, OK;
}
int cuGraphInstantiateWithFlags(Work** out, Work* graph, unsigned long long) {
    ENTER;
    return *out = new Work(*graph), OK;
}
int cuGraphDestroy(Work* graph) { ENTER; return delete graph, OK; }
int cuGraphExecDestroy(Work* graph) { return cuGraphDestroy(graph); }
int cuGraphLaunch(Work* graph, Stream* stream) {
    ENTER;
    for (const auto& work : *graph) enqueue(stream, work);
    return OK;
}

int cuModuleLoadData(Entry** out, const char* image) {
    if (!is_current) return INVALID_CONTEXT;
    if (is_faulty("all")) return INVALID_IMAGE;
    std::string source = image;
    if (is_faulty("tensor")) source = "#define mma_bytes(...)\n#define mma_halves(...)\n" + source;
    const std::string folder = getenv("CUDA_EMULATOR");
    const std::string name = folder + "/" + std::to_string(std::hash<std::string>()(source)) + ".so";
    if (access(name.c_str(), R_OK)) {
        const std::string draft = name + std::to_string(gettid());
        std::ofstream(draft + ".cpp") << "#include \"emulator.h\"\n" << source << "\nEXPORT\n";
        const std::string command = "cd \"$CUDA_EMULATOR\" && d=" + draft.substr(folder.size() + 1) +
                                    " && c++ -std=c++17 -Og -march=native -ffp-contract=off -w -fPIC -shared -nostdlib"
                                    " -DEMULATED_KERNEL $d.cpp libcuda.so -lm -o $d && rm $d.cpp";
        if (system(command.c_str()) || rename(draft.c_str(), name.c_str())) return INVALID_IMAGE;
    }
    void* library = dlopen(name.c_str(), RTLD_NOW);
    if (!library) return fprintf(stderr, "%s\n", dlerror()), INVALID_IMAGE;
    return *out = new Entry(((Entry(*)())dlsym(library, "entry"))()), OK;
}
int cuModuleGetFunction(Entry** out, Entry* module, const char* name) {
    return *out = module, strcmp(name, "run") ? INVALID_VALUE : OK;
}
int cuModuleUnload(Entry* module) { ENTER; return delete module, OK; }

int cuLaunchKernel(Entry* entry, unsigned x, unsigned y, unsigned z, int threads, unsigned rows, unsigned layers,
                   unsigned, Stream* stream, char*** parameters, void*) {
    ENTER;
    if (!x || !y || !z || y > 65535 || z > 65535 || threads != entry->threads || rows * layers != 1)
        return INVALID_VALUE;
    std::array<void*, 10> pointers{};
    for (int i = 0; i < entry->parameters; i++) {
        if (!is_allocated(*parameters[i], 1)) return INVALID_VALUE;
        pointers.at(i) = *parameters[i];
    }
    return enqueue(stream, [=, entry = *entry] { run_grid(entry, {x, y, z}, pointers.data()); });
}

}
