"""Converts JAX's arrays to NumPy's and back. It is imported only when a value holds one."""

from typing import Any

import jax
import numpy as np

_KEY_HINT = "keep jax.random.key_data(key), and give that to jax.random.wrap_key_data"


def plain(array: Any) -> Any:
    """`array` as NumPy's, which on the CPU shares its memory."""
    try:
        return np.asarray(array)
    except (TypeError, RuntimeError):
        if isinstance(array, jax.core.Tracer):
            raise TypeError("a tracer, which has no data outside of its jit") from None
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            raise TypeError(f"a random key of JAX's ({_KEY_HINT})") from None
        if array.is_deleted():
            raise TypeError("a JAX array that has been deleted or donated") from None
        raise


def adopt(array: Any) -> Any:
    """`array` on JAX's default device."""
    # Without `jax_enable_x64`, JAX would silently cut a 64-bit array to 32 bits.
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array
    return jax.device_put(array)
