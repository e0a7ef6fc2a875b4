/* The interface of a shared library that a Redpoll worker loads. Licence: Apache-2.0.
 *
 *     REDPOLL_FUNCTION(twice) {
 *         const DLTensor *x = &call->arguments[0];
 *         if (call->count != 1 || !redpoll_is(x, kDLFloat, 32)) return "give one float32 array";
 *         float *y = (float *)call->result(call, x->dtype, x->ndim, x->shape);
 *         if (!y) return "no memory";
 *         for (int64_t i = 0; i < redpoll_size(x); i++) y[i] = 2 * ((float *)x->data)[i];
 *         return NULL;
 *     }
 */
#ifndef REDPOLL_H
#define REDPOLL_H

#include <stddef.h>
#include <stdint.h>

/* The part of DLPack that is needed. To have all of it, include dlpack.h first. */
#ifndef DLPACK_DLPACK_H_
enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLBool = 6 };
typedef struct { int32_t device_type, device_id; } DLDevice;
typedef struct { uint8_t code, bits; uint16_t lanes; } DLDataType;
typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;
#endif

typedef struct RedpollCall {
    /* 1. A later version only adds fields at the end. */
    int32_t version;
    /* The arguments are contiguous copies in the processor's memory, aligned to 256 bytes. A number
     * is an int64, float64 or bool without dimensions, and bytes are a row of uint8. */
    int32_t count;
    const DLTensor *arguments;
    /* What to compute on. The function moves its data there, and waits for it before it returns. */
    DLDevice device;
    /* Adds a result, and gives its memory to fill, or NULL. With several, the caller gets a tuple. */
    void *(*result)(struct RedpollCall *call, DLDataType dtype, int32_t ndim, const int64_t *shape);
} RedpollCall;

#ifdef __cplusplus
#define REDPOLL_LINKAGE extern "C"
#else
#define REDPOLL_LINKAGE
#endif

/* Starts the function `name`. It returns NULL, or an error's text that outlives the call. */
#define REDPOLL_FUNCTION(name)                                                                     \
    REDPOLL_LINKAGE __attribute__((visibility("default"))) const char *redpoll_function_##name(   \
        RedpollCall *call)

static inline int redpoll_is(const DLTensor *tensor, int code, int bits) {
    return tensor->dtype.code == code && tensor->dtype.bits == bits;
}

/* How many elements it has. */
static inline int64_t redpoll_size(const DLTensor *tensor) {
    int64_t size = 1;
    for (int32_t axis = 0; axis < tensor->ndim; axis++) size *= tensor->shape[axis];
    return size;
}

#endif
