/* The CUDA driver's calls that run.py makes, on host memory, to test it without a GPU. */
#include <stdlib.h>
#include <string.h>

static char context, stream;
static struct { char *start; size_t size; } pinned[4096];
static int count;

int cuInit(unsigned flags) { return flags; }
int cuDeviceGet(int *device, int index) { *device = index; return index ? 101 : 0; }
int cuDevicePrimaryCtxRetain(void **out, int device) { *out = &context; return device; }
int cuCtxSetCurrent(void *given) { return given != &context; }
int cuCtxSynchronize(void) { return 0; }
int cuStreamCreate(void **out, unsigned flags) { *out = &stream; return flags != 1; }
int cuStreamSynchronize(void *given) { return given != &stream; }
int cuGetErrorString(int status, const char **text) { *text = "invalid argument"; return !status; }
int cuMemAlloc_v2(void **out, size_t size) { return !(*out = malloc(size)); }
int cuMemFree_v2(void *start) { free(start); return 0; }
int cuMemFreeHost(void *start) { return !start; }

int cuMemAllocHost_v2(void **out, size_t size) {
    pinned[count].size = size;
    return !(*out = pinned[count++].start = malloc(size));
}

int cuMemHostGetFlags(unsigned *flags, char *address) {
    for (int i = 0; i < count; i++)
        if (address >= pinned[i].start && address < pinned[i].start + pinned[i].size)
            return *flags = 0;
    return 1;
}

int cuMemcpyAsync(void *target, void *source, size_t size, void *given) {
    memmove(target, source, size);
    return given != &stream;
}
