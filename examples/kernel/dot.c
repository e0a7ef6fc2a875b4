/* The dot product of two float32 arrays, as a function that a worker can load. */
#include <redpoll.h>

REDPOLL_FUNCTION(dot) {
    const DLTensor *a = &call->arguments[0], *b = &call->arguments[1];
    if (call->count != 2 || !redpoll_is(a, kDLFloat, 32) || !redpoll_is(b, kDLFloat, 32) ||
        redpoll_size(a) != redpoll_size(b))
        return "give two float32 arrays of one size";
    float *sum = call->result(call, a->dtype, 0, NULL);
    if (!sum) return "no memory";
    const float *x = a->data, *y = b->data;
    float total = 0;
    for (int64_t i = 0, size = redpoll_size(a); i < size; i++) total += x[i] * y[i];
    *sum = total;
    return NULL;
}
