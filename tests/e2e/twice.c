/* The operator org.example.Twice, on a [1, 3] tensor. The runtime's wheel has no headers, so this
   calls its C API by position in the function table, which the runtime keeps stable. */
#include <stddef.h>
#include <stdint.h>

enum { CREATE_DOMAIN = 26, ADD_TO_DOMAIN, ADD_DOMAIN, TENSOR_DATA = 51, GET_INPUT = 90, GET_OUTPUT };
typedef void *(*Function)();
static const Function *api;

static void *create(void) { return &api; }
static const char *name(void) { return "Twice"; }
static void *nothing(void) { return NULL; }
static size_t one(void) { return 1; } /* One input and one output, both of type 1: float. */

static void compute(void *kernel, void *context) {
    void *input, *output;
    float *x, *y;
    int64_t shape[] = {1, 3};
    api[GET_INPUT](context, (size_t)0, &input);
    api[GET_OUTPUT](context, (size_t)0, shape, (size_t)2, &output);
    api[TENSOR_DATA](input, &x);
    api[TENSOR_DATA](output, &y);
    for (int i = 0; i < 3; i++) y[i] = 2 * x[i];
}

static const struct {
    uint32_t version;
    void *methods[32];
} twice = {8, {create, name, nothing, one, one, one, one, compute, nothing, nothing, nothing}};

void *RegisterCustomOps(void *options, const Function *base) {
    void *domain;
    api = base[0](1);
    api[CREATE_DOMAIN]("org.example", &domain);
    api[ADD_TO_DOMAIN](domain, &twice);
    return api[ADD_DOMAIN](options, domain);
}
