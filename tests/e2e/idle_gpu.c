/* A GPU that computes nothing, on which ONNX Runtime's CUDA provider starts. Whatever is not
   defined here is generated as a function that succeeds. */
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>

int captures, replays;

static int handle(void **made) { return !(*made = calloc(1, 64)); }
#define CREATES(name) int name(void **made) { return handle(made); }
CREATES(cublasCreate_v2) CREATES(cublasLtCreate) CREATES(cudnnCreate) CREATES(cudaGraphInstantiate)
CREATES(cudaStreamCreateWithFlags) CREATES(cudaEventCreateWithFlags) CREATES(cudaEventCreate)

int cudaGetDeviceCount(int *count) { return !(*count = 1); }
int cudaGetDevice(int *index) { return *index = 0; }
int cudaDeviceGetAttribute(int *value, int which) { return !(*value = 9); }
int cudaMemGetInfo(size_t *idle, size_t *all) { return !(*idle = *all = 1ul << 34); }
size_t cudnnGetVersion(void) { return 99900; }

int cudaGetDeviceProperties(struct cudaDeviceProp *gpu, int index) {
    memset(gpu, 0, sizeof *gpu);
    gpu->major = 8, gpu->warpSize = 32, gpu->multiProcessorCount = 100;
    gpu->maxThreadsPerBlock = gpu->maxThreadsPerMultiProcessor = 1024;
    gpu->sharedMemPerBlock = gpu->sharedMemPerBlockOptin = gpu->sharedMemPerMultiprocessor = 1 << 17;
    for (int axis = 0; axis < 3; axis++) gpu->maxGridSize[axis] = gpu->maxThreadsDim[axis] = 65535;
    return 0;
}

int cudaMalloc(void **block, size_t size) {
    return posix_memalign(block, 256, size) || !memset(*block, 0, size);
}
int cudaMallocHost(void **block, size_t size) { return cudaMalloc(block, size); }
int cudaMemcpy(void *to, void *from, size_t size) { return !memmove(to, from, size) && size; }
int cudaMemcpyAsync(void *to, void *from, size_t size) { return cudaMemcpy(to, from, size); }

/* To wait for a stream that is being captured is an error. */
static int capturing;
int cudaStreamBeginCapture(void) { return !(capturing = 1); }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = capturing, 0; }
int cudaStreamSynchronize(void) { return capturing * cudaErrorStreamCaptureUnsupported; }
int cudaStreamEndCapture(void *stream, void **graph) {
    capturing = 0, captures++;
    return getenv("FAIL_CAPTURE") ? cudaErrorStreamCaptureInvalidated : handle(graph);
}
int cudaGraphLaunch(void) { return !++replays; }
const char *cudaGetErrorName(void) { return "an error of the idle GPU"; }
const char *cudaGetErrorString(void) { return cudaGetErrorName(); }
