"""Times Flower's own functions for SecAgg+, clipping and noise, in CPU seconds."""

import statistics
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
from flwr.common import bytes_to_ndarray, ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import Key
from flwr.supercore import differential_privacy

client = import_module("flwr.client.mod.secure_aggregation.secaggplus_mod")
server = import_module("flwr.server.workflow.secure_aggregation.secaggplus_workflow")

Arrays = list[Any]
THRESHOLD, SAMPLES = 5, 1000


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.process_time()
    return work(*arguments), time.process_time() - start


def secure_mean(updates: list[Arrays]) -> dict[str, float]:
    """A client's masking, the server's unmasking and the mean's error, at the defaults."""
    ids, defaults = list(range(len(updates))), server.SecAggPlusWorkflow(len(updates), THRESHOLD)
    clip, steps, modulus = (
        defaults.clipping_range,
        defaults.quantization_range,
        defaults.modulus_range,
    )
    terms = {Key.SAMPLE_NUMBER: len(ids), Key.SHARE_NUMBER: len(ids), Key.THRESHOLD: THRESHOLD}
    terms |= {Key.CLIPPING_RANGE: clip, Key.TARGET_RANGE: steps, Key.MOD_RANGE: modulus}
    terms |= {Key.MAX_WEIGHT: defaults.max_weight}
    states = [client.SecAggPlusState(nid=number) for number in ids]
    keys = {str(state.nid): list(client._setup(state, terms).values()) for state in states}
    shared = [dict(zip(*client._share_keys(state, keys).values(), strict=True)) for state in states]

    total, masking = None, []
    for state, update in zip(states, updates, strict=True):
        others = [number for number in ids if number != state.nid]
        inbox = {
            Key.SOURCE_LIST: others,
            Key.CIPHERTEXT_LIST: [shared[x][state.nid] for x in others],
        }
        given = state, inbox, SAMPLES, ndarrays_to_parameters(update)
        reply, seconds = timed(client._collect_masked_vectors, *given)
        masking.append(seconds)
        vector = list(map(bytes_to_ndarray, reply[Key.MASKED_PARAMETERS]))
        total = vector if total is None else server.parameters_addition(total, vector)
    alive = {Key.ACTIVE_NODE_ID_LIST: ids, Key.DEAD_NODE_ID_LIST: []}
    shares = [client._unmask(state, alive)[Key.SHARE_LIST] for state in states]

    def unmask(total: Arrays) -> Arrays:
        total = server.parameters_mod(total, modulus)
        for own in zip(*shares, strict=True):
            seed, shapes = server.combine_shares(list(own)), server.get_parameters_shape(total)
            total = server.parameters_subtraction(
                total, server.pseudo_rand_gen(seed, modulus, shapes)
            )
        weight, total = server.factor_extract(server.parameters_mod(total, modulus))
        mean = server.dequantize(total, clip, steps)
        for array in mean:
            array -= (len(ids) - 1) * clip
            array *= steps / weight
        return mean

    mean, unmasking = timed(unmask, total)
    exact = (np.mean(arrays, axis=0, dtype=float) for arrays in zip(*updates, strict=True))
    error = max(np.abs(a - b).max() for a, b in zip(mean, exact, strict=True))
    return {"mask": statistics.median(masking), "unmask": unmasking, "error": error}


def clip_and_noise(model: Arrays, updates: list[Arrays]) -> float:
    """For one update. It changes `updates`."""

    def work(update: Arrays) -> None:
        differential_privacy.compute_clip_model_update(update, model, 1.0)
        differential_privacy.add_gaussian_noise_inplace(update, 0.125)

    return statistics.median(timed(work, update)[1] for update in updates[:3])
