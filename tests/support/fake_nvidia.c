// Stands in for the driver, for NVRTC and for NCCL. Macros give the version, the card and the architectures.
// Its "code" says which NVRTC was asked for which target.

#include <stdio.h>
#include <string.h>

int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int* version) { *version = VERSION / 10 * 1000 + VERSION % 10 * 10; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
    *value = attribute == 75 ? FIRST / 10 : FIRST % 10;
    return device == 0 ? 0 : 101;
}

int ncclGetVersion(int* version) { *version = VERSION * 100; return 0; }

static const int ALL[] = {50, 70, 75, 80, 90, 100, 120, 121};
static char code[64];

static int known(int* into) {
    int count = 0;
    for (int at = 0; at < sizeof ALL / sizeof *ALL; at++) {
        if (ALL[at] >= FIRST && ALL[at] <= LAST) into[count++] = ALL[at];
    }
    return count;
}

int nvrtcVersion(int* major, int* minor) { *major = VERSION / 10, *minor = VERSION % 10; return 0; }
int nvrtcGetNumSupportedArchs(int* count) { *count = known((int[8]){0}); return 0; }
int nvrtcGetSupportedArchs(int* into) { known(into); return 0; }
int nvrtcCreateProgram() { return 0; }
int nvrtcAddNameExpression() { return 0; }
int nvrtcDestroyProgram() { return 0; }
int nvrtcCompileProgram(void* program, int count, const char** options) {
    snprintf(code, sizeof code, "%d %s", VERSION, options[0]);
    return 0;
}
int nvrtcGetLoweredName(void* program, const char* name, const char** symbol) { *symbol = "k"; return 0; }
int nvrtcGetProgramLogSize(void* program, size_t* size) { *size = 0; return 0; }
int nvrtcGetProgramLog() { return 0; }
int nvrtcGetPTXSize(void* program, size_t* size) { *size = strlen(code) + 1; return 0; }
int nvrtcGetPTX(void* program, char* into) { strcpy(into, code); return 0; }
int nvrtcGetCUBINSize(void* program, size_t* size) { *size = strstr(code, "sm_") ? strlen(code) + 1 : 0; return 0; }
int nvrtcGetCUBIN(void* program, char* into) { return nvrtcGetPTX(program, into); }
