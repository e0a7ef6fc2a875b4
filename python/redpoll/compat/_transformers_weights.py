"""The weights of a Trainer's model that travel: all of them, or a PEFT model's adapter."""

import copy
import logging
import sys
import zlib
from pathlib import Path
from typing import Any

from redpoll._errors import BadValue
from redpoll.compat._parameters import as_tensors

_log = logging.getLogger("redpoll")


class TrainerWeights:
    def __init__(self, model: Any) -> None:
        # `torch.compile` wraps a model, and would put its own prefix before each name.
        self._model = getattr(model, "_orig_mod", model)
        self._adapter = _adapter_tensors(self._model)

    def shared(self) -> Any:
        """The tensors that make up Redpoll's model."""
        if self._adapter is None:
            return self._model.state_dict()
        return {name: tensor.detach() for name, tensor in self._adapter.items()}

    def load(self, model: Any) -> None:
        import torch

        tensors = as_tensors(model)
        if self._adapter is None:
            self._model.load_state_dict(tensors)
            return
        theirs, ours = (
            {k: list(v.shape) for k, v in it.items()} for it in (tensors, self._adapter)
        )
        if theirs != ours:
            name = min(key for key in theirs | ours if theirs.get(key) != ours.get(key))
            raise BadValue(
                f"the run's model does not match make's adapter: {name} is "
                f"{theirs.get(name, 'missing')} in the run's, and {ours.get(name, 'missing')} here"
            )
        with torch.no_grad():
            for name, tensor in self._adapter.items():
                tensor.copy_(tensors[name])

    def checked_base(self, earlier: int | None) -> int | None:
        """A checksum of the start of each frozen weight, which must equal the `earlier` one."""
        import torch

        if self._adapter is None:
            return None
        sent = set(map(id, self._adapter.values()))
        checksum = 0
        for weight in self._model.parameters():
            if id(weight) not in sent and not weight.is_meta:
                start = weight.detach().reshape(-1)[:16].to("cpu", torch.float32)
                checksum = zlib.crc32(start.numpy().tobytes(), checksum)
        if earlier not in (None, checksum):
            raise BadValue(
                "the frozen base model differs from the one that this client last trained on\n"
                "  Load it from a file, or make it in @app.setup. If the change is meant, name "
                "the client in --reset-state."
            )
        return checksum

    def _new_base_weights(self) -> list[str]:
        """The frozen weights that `from_pretrained` has not read, but that were made at random."""
        import torch

        if self._adapter is None:
            return []
        sent = set(map(id, self._adapter.values()))
        return [
            name
            for name, x in self._model.named_parameters()
            if type(x) is torch.nn.Parameter and id(x) not in sent
            # PEFT keeps the original of each module in `modules_to_save`, and never uses it.
            if not hasattr(x, "_is_hf_initialized") and ".original_module." not in name
        ]

    def export(self, folder: Path) -> None:
        model = self._model
        if not hasattr(model, "save_pretrained"):
            _save_whole(model, folder)
            return
        new = self._new_base_weights()
        if not (new and hasattr(model, "get_base_model")):
            _save_pretrained(model, folder)
            if new:
                _log.warning(
                    "warning: %s is frozen, and is neither from a checkpoint nor in the export, so "
                    "the export loads as another model. peft.get_peft_model would keep it",
                    new[0],
                )
            return
        # Nobody could load the adapter without this very base.
        model = copy.deepcopy(model)
        config = model.active_peft_config
        config.base_model_name_or_path = "./base"
        if hasattr(config, "init_lora_weights"):
            # PiSSA and its like have changed this base already, and must not do so again.
            config.init_lora_weights = True
        _save_pretrained(model, folder, save_embedding_layers=False)
        base = model.get_base_model() if config.is_prompt_learning else model.unload()
        _save_whole(base, folder / "base")


def _save_pretrained(model: Any, folder: Path, **options: Any) -> None:
    """Saves `model` for `from_pretrained(folder)`. Of a PEFT model, only the active adapter."""
    if not hasattr(model, "get_base_model"):
        model.save_pretrained(folder, **options)
        return
    name = model.active_adapter
    model.save_pretrained(folder, selected_adapters=[name], **options)
    if name != "default":
        for file in (folder / name).iterdir():
            file.rename(folder / file.name)
        (folder / name).rmdir()


def _save_whole(model: Any, folder: Path) -> None:
    """Saves a model of Transformers' with its config, and any other module as its weights alone."""
    if hasattr(model, "save_pretrained"):
        model.save_pretrained(folder)
        return
    from safetensors.torch import save_model

    folder.mkdir(exist_ok=True)
    save_model(model, str(folder / "model.safetensors"), {"format": "pt"})


def _adapter_tensors(model: Any) -> dict[str, Any] | None:
    """The adapter's own parameters and buffers, by the names that PEFT saves them under."""
    import torch

    peft = sys.modules.get("peft")
    if peft is None:
        return None
    if isinstance(model, peft.PeftModel):
        adapter = model.active_adapter
    elif getattr(model, "_hf_peft_config_loaded", False):
        adapter = model.active_adapters()[0]
    else:
        return None
    state = model.state_dict(keep_vars=True)
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    if model.peft_config[adapter].is_prompt_learning:
        # PEFT saves the prompt encoder's output, from which training could not go on.
        return trained
    # With "auto", PEFT would ask the Hub whether the vocabulary has changed.
    tensors: dict[str, Any] = peft.get_peft_model_state_dict(
        model, state, adapter, save_embedding_layers=False
    )
    own = set(map(id, state.values()))
    tensors = {name: x for name, x in tensors.items() if id(x) in own}
    for name, layer in model.named_modules():
        is_norm = isinstance(layer, torch.nn.modules.batchnorm._NormBase)
        if is_norm and layer.track_running_stats and "original_module" not in name:
            trained[f"{name}.running_mean"] = layer.running_mean
    sent = set(map(id, tensors.values()))
    if lost := [name for name, x in trained.items() if id(x) not in sent]:
        raise BadValue(
            f"training changes {lost[0]}, which is no part of the adapter and would be lost\n"
            "  Name its module in the PEFT config's modules_to_save."
        )
    return tensors
