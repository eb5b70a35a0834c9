// Stands in for NVTX, and logs each call to the file that is named as its listener.
#include <stdio.h>
#include <stdlib.h>

static int note(const char* call, const char* name) {
    FILE* log = fopen(getenv("NVTX_INJECTION64_PATH"), "a");
    fprintf(log, "%s %s\n", call, name);
    return fclose(log);
}

unsigned long long nvtxRangeStartA(const char* name) { return note("start", name); }
void nvtxRangeEnd(unsigned long long id) { note("end", ""); }
int nvtxRangePushA(const char* name) { return note("push", name); }
int nvtxRangePop(void) { return note("pop", ""); }
