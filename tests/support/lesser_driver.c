// Stands in for the driver, in front of the real one. It reports a card with a display's time limit, no
// 64-bit stream writes and a small largest pitch, and has no conditional or device-updatable nodes.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))

enum { NOT_SUPPORTED = 801, MAX_PITCH = 64 };

int cuDeviceGetAttribute(int* value, int attribute, int device) {
    int status = REAL(cuDeviceGetAttribute)(value, attribute, device);
    if (attribute == 11) *value = MAX_PITCH;
    if (attribute == 17) *value = 1;  // KERNEL_EXEC_TIMEOUT
    if (attribute == 122) *value = 0; // CAN_USE_64_BIT_STREAM_MEM_OPS
    return status;
}

int cuStreamWriteValue64_v2() { abort(); }

int cuModuleGetFunction(void* function, void* module, const char* name) {
    if (strstr(name, "resident")) abort();
    return REAL(cuModuleGetFunction)(function, module, name);
}

// The words of a CUDA_MEMCPY3D that are its two pitches and its height.
static void check(const size_t* copy) {
    if (copy[23] > 1 && (copy[9] > MAX_PITCH || copy[20] > MAX_PITCH)) abort();
}

int cuMemcpy3DAsync_v2(const size_t* copy, void* stream) {
    check(copy);
    return REAL(cuMemcpy3DAsync_v2)(copy, stream);
}

int cuGraphAddMemcpyNode(void* node, void* graph, void* after, size_t count, const size_t* copy, void* context) {
    check(copy);
    return REAL(cuGraphAddMemcpyNode)(node, graph, after, count, copy, context);
}

int cuGraphConditionalHandleCreate() { return NOT_SUPPORTED; }

int cuGraphKernelNodeSetAttribute(void* node, int attribute, void* value) {
    return attribute == 13 ? NOT_SUPPORTED : REAL(cuGraphKernelNodeSetAttribute)(node, attribute, value);
}
