"""The models that the benchmarks work on."""

from typing import Any

import numpy as np
import redpoll
from huggingface_hub import hf_hub_download

Model = dict[str, Any]


def resnet18_path() -> str:
    return hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")


def resnet50_path() -> str:
    return hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")


def smollm2_path() -> str:
    return hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")


def weights(path: str) -> Model:
    """A model without its integer counters, which Flower would turn into floats."""
    return {k: v for k, v in redpoll.load(path).items() if v.dtype == np.float32}


def resnet18() -> Model:
    return weights(resnet18_path())


def resnet50() -> Model:
    return weights(resnet50_path())


def noisy(base: Model, count: int) -> list[tuple[Model, int]]:
    """`count` updates around `base`, each with its samples."""
    rng = np.random.default_rng(0)
    models = [
        {
            k: v + rng.standard_normal(v.shape, np.float32) * np.float32(0.01)
            for k, v in base.items()
        }
        for _ in range(count)
    ]
    return list(zip(models, map(int, rng.integers(50, 500, count)), strict=True))
