"""Hugging Face's folders: a mean that `from_pretrained` loads, or the reason why there is none."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import redpoll
from helpers import command, f32


def folder(name, tensors, file="model", **files):
    Path(name).mkdir()
    redpoll.save(tensors, f"{name}/{file}.safetensors")
    for stem, content in files.items():
        Path(name, f"{stem}.json").write_text(json.dumps(content, indent=2))
    return name, 1


@pytest.mark.slow
def test_the_mean_of_models_and_of_adapters_loads_with_its_config_and_tokenizer():
    import peft
    import tokenizers
    import torch
    import transformers as hf

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "?": 2}, "?"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages }}")
    config = hf.GPT2Config(vocab_size=8, n_positions=4, n_embd=8, n_layer=1, n_head=2)
    nets = [hf.GPT2LMHeadModel(config) for _ in range(3)]
    nets[0].save_pretrained("a", max_shard_size="1KB")
    tokenizer.save_pretrained("a")
    for private in "optimizer.pt", "trainer_state.json", "train_results.json", "README.md":
        Path("a", private).write_text("{}")
    nets[1].save_pretrained("b")
    # As older releases saved it: with the tied head.
    config.save_pretrained("c")
    torch.save(nets[2].state_dict(), "c/pytorch_model.bin")
    command("aggregate", "a:1", "b:1", "c:2", "-o", "mean")
    mean, report = hf.AutoModelForCausalLM.from_pretrained("mean", output_loading_info=True)
    assert not any(report.values())
    for name, found in mean.state_dict().items():
        a, b, c = (net.state_dict()[name].double() for net in nets)
        assert torch.equal(found, ((a + b + 2 * c) / 4).float())
    loaded = hf.AutoTokenizer.from_pretrained("mean")
    assert (loaded("b").input_ids, loaded.chat_template) == ([1], "{{ messages }}")
    assert {path.stem for path in Path("mean").iterdir()} == {
        *("model", "config", "generation_config"),
        *("tokenizer", "tokenizer_config", "chat_template"),
    }

    lora, states = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=True), []
    for name in "xy":
        adapted = peft.get_peft_model(hf.GPT2LMHeadModel.from_pretrained("mean"), lora)
        adapted.save_pretrained(name)
        states.append(peft.get_peft_model_state_dict(adapted))
    assert "holds another model's" in command("aggregate", "x", "y", "-o", "mean", status=1)
    command("aggregate", "x", "y", "-o", "adapter/")
    adapted = peft.PeftModel.from_pretrained(mean, "adapter")
    found = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    assert found and all(
        torch.allclose(x, (states[0][k] + states[1][k]) / 2) for k, x in found.items()
    )


def test_a_server_optimiser_steps_a_folder_in_place():
    folder("current", {"w": f32(0)}, config={"model_type": "x"})
    folder("a", {"w": f32(1)}, config={"model_type": "x", "transformers_version": "5"})
    Path("current/notes.csv").write_text("mine")
    for _ in range(2):
        flags = ["--strategy=fedavgm:lr=0.5,momentum=0", "--state=state", "--model=current"]
        command("aggregate", "a", *flags, "-o", "current")
    assert redpoll.load("current")["w"] == 0.75 and Path("current/notes.csv").read_text() == "mine"
    assert json.loads(Path("current/config.json").read_text()) == {"model_type": "x"}


def test_a_folder_needs_an_input_that_has_a_config():
    redpoll.save({"w": f32(1)}, "a.safetensors")
    assert "end the name in .safetensors" in command(
        "aggregate", "a.safetensors", "-o", "b", status=1
    )
    folder("a", {"w": f32(1)}, config={})
    folder("a/2_Dense", {"w": f32(1)}, config={})
    assert "2_Dense: it has weights of its own" in command("aggregate", "a", "-o", "b", status=1)
    assert not Path("b").exists()


LABELS, SWAPPED = {"0": "ill", "1": "well"}, {"0": "well", "1": "ill"}


@pytest.mark.parametrize(
    ("file", "first", "second", "cause"),
    [
        ("adapter_config", {"lora_alpha": 8}, {"lora_alpha": 16}, "lora_alpha 16, expected 8"),
        ("adapter_config", {}, {"use_rslora": True}, "use_rslora true"),
        ("adapter_config", {"alpha_pattern": {"q": 4}}, {"alpha_pattern": {}}, "alpha_pattern"),
        ("adapter_config", {"alpha": 1}, {"alpha": 64}, "alpha 64, expected 1"),
        ("adapter_config", {"projection_prng_key": 0}, {"projection_prng_key": 1}, "prng_key"),
        ("adapter_config", {"init_lora_weights": True}, {"init_lora_weights": "pissa"}, "pissa"),
        ("config", {"n_head": 2}, {"n_head": 4}, "n_head"),
        ("config", {"activation_function": "gelu"}, {"activation_function": "relu"}, "relu"),
        ("config", {"rope_theta": 1e4}, {"rope_parameters": {"rope_theta": 5e5}}, "rope_theta"),
        ("vocab", {"a": 0, "b": 1}, {"a": 1, "b": 0}, "vocab.json has other tokens"),
        ("config", {"id2label": LABELS}, {"id2label": SWAPPED}, "id2label"),
        ("config", {"num_attention_heads": 2}, {"num_attention_heads": 4}, "num_attention_heads"),
        ("config", {}, {"quantization_config": {"bits": 4}}, "quantization_config"),
        (
            "tokenizer",
            {"added_tokens": [{"id": 9, "content": "<dose>"}]},
            {"added_tokens": [{"id": 9, "content": "<age>"}]},
            "other tokens",
        ),
    ],
)
def test_settings_that_change_the_weights_meaning_must_match(file, first, second, cause):
    weights = "adapter_model" if file == "adapter_config" else "model"
    a = folder("a", {"w": f32(1)}, weights, **{file: first})
    b = folder("b", {"w": f32(3)}, weights, **{file: second})
    with pytest.raises(redpoll.BadUpdate, match=f"b does not match a\n.*{cause}"):
        redpoll.aggregate([a, b])
    with pytest.raises(redpoll.BadUpdate, match=cause):
        redpoll.aggregate([a, (f"b/{weights}.safetensors", 1)], model={"w": f32(0)})
    aggregator = redpoll.Aggregator()
    aggregator.contribute("a", "a", 1)
    with pytest.raises(redpoll.BadUpdate, match=cause):
        aggregator.contribute("b", "b", 1)


def test_folders_are_held_against_each_other_if_the_first_lacks_the_setting():
    configs = {"bare": {}, "a": {"id2label": LABELS}, "b": {"id2label": SWAPPED}}
    updates = [folder(name, {"w": f32(1)}, config=config) for name, config in configs.items()]
    with pytest.raises(redpoll.BadUpdate, match=r"b does not match a\n.*id2label"):
        redpoll.aggregate(updates)
    aggregator = redpoll.Aggregator()
    aggregator.contribute("bare", "bare", 1), aggregator.contribute("a", "a", 1)
    with pytest.raises(redpoll.BadUpdate, match="id2label"):
        aggregator.contribute("b", "b", 1)
    aggregator.aggregate(), aggregator.contribute("b", "b", 1)


def test_a_peer_can_replace_its_folder_with_one_of_other_settings():
    configs = {"bare": {}, "a": {"id2label": LABELS}, "b": {"id2label": SWAPPED}}
    for name, config in configs.items():
        folder(name, {"w": f32(1)}, config=config)
    aggregator = redpoll.Aggregator()
    for peer, name in [("p", "bare"), ("q", "a"), ("q", "b"), ("r", "b")]:
        aggregator.contribute(peer, name, 1)
    with pytest.raises(redpoll.BadUpdate, match=r"of q does not match the update of r"):
        aggregator.contribute("q", "a", 1)


def test_a_vocabulary_by_lines_must_match_whatever_its_line_ends():
    for name, text in {"a": b"x\ny\n", "b": b"x\r\ny\r\r", "c": b"y\nx\n"}.items():
        folder(name, {"w": f32(1)}, config={"hidden_activation": None if name == "a" else "gelu"})
        Path(name, "vocab.txt").write_bytes(text)
    command("aggregate", "a", "b", "-o", "mean")
    assert "vocab.txt has other tokens" in command("aggregate", "a", "c", "-o", "mean", status=1)


def test_only_an_earlier_models_files_are_replaced_and_those_that_stay_are_named():
    folder("a", {"w": f32(1)}, config={"a": 1}, generation_config={})
    folder("b", {"w": f32(2)}, config={"b": 1})
    Path("mean").mkdir()
    Path("mean/config.json").write_text("mine")
    assert "config.json would replace it" in command("aggregate", "a", "-o", "mean", status=1)
    Path("mean/config.json").unlink()
    assert "warning" not in command("aggregate", "a", "-o", "mean")
    Path("mean/train.py").write_text("mine"), Path("b/train.py").write_text("the site's")
    assert "train.py would replace it" in command("aggregate", "b", "-o", "mean", status=1)
    assert Path("mean/train.py").read_text() == "mine" and redpoll.load("mean")["w"] == 1
    Path("b/train.py").unlink()
    assert "b lacks (generation_config.json)" in command("aggregate", "b", "-o", "mean")
    assert json.loads(Path("mean/config.json").read_text()) == {"b": 1}


def test_a_trainers_output_folder_is_told_from_its_checkpoints():
    Path("out").mkdir(), folder("out/checkpoint-500", {"w": f32(1)})
    assert "(checkpoint-500)" in command("aggregate", "out", "-o", "a.npz", status=1)


def test_settings_that_mean_the_same_pass_and_another_base_gets_a_warning():
    first = {"lora_alpha": 8, "use_rslora": False, "base_model_name_or_path": "hub/gpt2"}
    second = {"lora_alpha": 8.0, "lora_dropout": 0.1, "base_model_name_or_path": "/srv/gpt2/"}
    first["init_lora_weights"], second["init_lora_weights"] = True, "gaussian"
    config = {"time_step_limit": [0, float("inf")]}
    folder("a", {"w": f32(1)}, "adapter_model", adapter_config=first, config=config)
    folder("b", {"w": f32(3)}, "adapter_model", adapter_config=second)
    assert "warning" not in command("aggregate", "a", "b", "-o", "mean")
    other = second | {"base_model_name_or_path": "hub/llama"}
    Path("b/adapter_config.json").write_text(json.dumps(other), encoding="utf-16")
    assert "b is an adapter for hub/llama" in command("aggregate", "a", "b", "-o", "mean")
    Path("b/adapter_config.json").write_text("{")
    assert "adapter_config.json: it is not JSON" in command(
        "aggregate", "a", "b", "-o", "m", status=1
    )
    assert redpoll.load("b")["w"] == 3


def e4m3(x):
    return np.array([x], ml_dtypes.float8_e4m3fn)


@pytest.mark.parametrize(
    ("make", "tensor"),
    [
        (lambda x: {"fc.qweight": np.int32([x]), "fc.scales": f32(1)}, "fc.qweight"),
        (lambda x: {"fc.weight": np.uint8([x]), "fc.weight.absmax": f32(1)}, "fc.weight"),
        (lambda x: {"fc.weight": np.uint32([x]), "fc.scales": f32(1)}, "fc.weight"),
        (lambda x: {"up_blocks": np.uint8([x]), "up_scales": np.uint8([1])}, "up_blocks"),
        (lambda x: {"fc.weight": np.int8([x]), "fc.SCB": f32(x)}, "fc.SCB"),
        (lambda x: {"fc.weight": e4m3(x), "fc.weight_scale_inv": f32(x)}, "fc.weight_scale_inv"),
    ],
)
def test_quantised_weights_are_refused_unless_they_are_frozen(make, tensor):
    with pytest.raises(redpoll.BadUpdate, match="quantised weights") as refusal:
        redpoll.aggregate([(make(1), 1), (make(2), 1)])
    assert refusal.value.tensor == tensor
    frozen = [(make(1) | {"lora": f32(x)}, 1) for x in (1, 3)]
    assert redpoll.aggregate(frozen).model["lora"] == 2
    chosen = redpoll.aggregate([(make(x), 1) for x in (1, 2, 2)], "krum").model
    assert chosen[tensor] == 2


def test_counters_whose_names_only_end_alike_are_averaged():
    updates = [({"n_blocks": np.int32([x]), "seg_idx": np.uint8([x])}, 1) for x in (1, 3)]
    assert redpoll.aggregate(updates).model == {"n_blocks": 2, "seg_idx": 2}


def test_a_config_shows_a_scheme_that_the_names_do_not():
    config = {"quantization_config": {"quant_method": "aqlm"}}
    a, b = (folder(name, {"fc.codes": np.int16([ord(name)])}, config=config) for name in "ab")
    assert "fc.codes belongs to quantised" in command("aggregate", "a", "b", "-o", "m", status=1)
    assert redpoll.aggregate([(redpoll.load(a[0]), 1), (redpoll.load(b[0]), 1)]).model
