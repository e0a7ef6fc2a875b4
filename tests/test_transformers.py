"""The adapter for Hugging Face's Trainer."""

import functools
import os
from pathlib import Path

import peft
import pytest
import redpoll
import safetensors.torch
import torch
import transformers
from adapters import (
    alone,
    assert_differ,
    assert_same,
    called,
    first_model,
    played,
    trained_secretly,
)
from helpers import command, python
from redpoll.compat import _adapter
from redpoll.compat.transformers import app

pytestmark = pytest.mark.slow


def network(dropout=0.0):
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        attention_dropout=dropout,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def with_lora(net, **options):
    return peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=["v_proj"], **options))


def texts(count):
    """Each starts with its own index."""
    rows = (torch.arange(count)[:, None] * torch.arange(1, 7)) % 64
    return [{"input_ids": row, "labels": row} for row in rows]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(texts(13))


def make(ctx, net=network, data=lambda: texts(13), evaluates=False, seen=None, **arguments):
    def collate(rows):
        return transformers.default_data_collator(rows)

    model = net()
    if seen is not None:
        model.register_forward_pre_hook(
            lambda _, __, inputs: seen.extend(inputs["input_ids"][:, 0].tolist()), with_kwargs=True
        )
    defaults = {
        "per_device_train_batch_size": 2,
        "learning_rate": ctx.config.get("lr", 0.02),
        "max_steps": 9,
        "train_sampling_strategy": "sequential",
        "report_to": [],
    }
    args = transformers.TrainingArguments(**defaults | arguments)
    return transformers.Trainer(model, args, collate, data(), texts(5) if evaluates else None)


def trained_alone(make):
    def train():
        trainer = make(redpoll.Context())
        trainer.args.save_strategy, trainer.args.dataloader_pin_memory = "no", False
        trainer.accelerator.free_memory = lambda: None
        trainer.train()
        is_peft = isinstance(trainer.model, peft.PeftModel)
        return (
            peft.get_peft_model_state_dict(trainer.model) if is_peft else trainer.model.state_dict()
        )

    return alone(train)


# An epoch is 7 batches, or 4 steps of two batches.
SCHEDULE = {
    "gradient_accumulation_steps": 2,
    "warmup_steps": 2,
    "max_grad_norm": 0.05,
    "weight_decay": 0.1,
}
PLATEAU = {
    "lr_scheduler_type": "reduce_lr_on_plateau",
    "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9},
    "metric_for_best_model": "loss",
    "eval_strategy": "epoch",
    "evaluates": True,
    "per_device_train_batch_size": 7,
}


@pytest.mark.parametrize(
    ("options", "config"),
    [
        (SCHEDULE, {"steps": 3}),
        (SCHEDULE | {"net": lambda: with_lora(network(), modules_to_save=["norm"])}, {"steps": 3}),
        (SCHEDULE | {"max_steps": -1, "lr_scheduler_type": "cosine"}, {"epochs": 1}),
        (SCHEDULE | {"data": Stream}, {"steps": 3}),
        ({"data": Stream, "max_steps": 6, "per_device_train_batch_size": 7}, {"steps": 2}),
        ({"train_sampling_strategy": "random", "data_seed": 5}, {"steps": 3}),
        (PLATEAU, {"steps": 3}),
        ({"net": lambda: network().bfloat16(), "optim": "adafactor"}, {"steps": 3}),
    ],
    ids=["steps", "lora", "epochs", "stream", "stream's end", "shuffled", "plateau", "adafactor"],
)
def test_rounds_equal_the_trainer_alone(options, config):
    made = functools.partial(make, **options)
    assert_same(played(app(made), 3, config=config)[-1].model, trained_alone(made))


@pytest.mark.parametrize("strategy", ["random", "group_by_length"])
def test_each_client_and_epoch_has_an_order_of_its_own_across_rounds(strategy):
    seen = {"0": [], "1": [], None: None}
    options = {"train_sampling_strategy": strategy, "max_steps": 20}
    made = app(lambda ctx: make(ctx, seen=seen[ctx.client], **options))
    played(made, 3, clients=2, config={"steps": 5})
    epochs = [tuple(seen[client][start : start + 13]) for client in "01" for start in (0, 13)]
    assert all(sorted(epoch) == list(range(13)) for epoch in epochs) and len(set(epochs)) == 4


def test_samples_and_metrics_and_nothing_else(capfd):
    noisy = {"push_to_hub": True, "save_steps": 1, "logging_steps": 1, "output_dir": "stray"}
    made = app(functools.partial(make, evaluates=True, gradient_accumulation_steps=2, **noisy))
    first, second = played(made, 2, config={"steps": 3})
    assert (first.samples, second.samples) == (12, 1 + 8)
    assert first.metrics.keys() == {"train.loss", "train.learning_rate", "evaluate.loss"}
    assert first.metrics["train.loss"] == pytest.approx(4.16, abs=0.1)
    assert called(made, "evaluate", first.model).samples == 5
    assert capfd.readouterr() == ("", "") and not os.listdir()
    callers = []
    [whole] = played(app(lambda ctx: callers.append(ctx.client) or make(ctx)), 1)
    assert callers == [None, "0", None]
    assert whole.samples == 13 and "evaluate.loss" not in whole.metrics and not whole.failures


def test_training_goes_on_past_the_schedule_with_a_warning(caplog):
    _adapter.warn_of_ended_schedule.cache_clear()
    constant = functools.partial(make, lr_scheduler_type="constant")
    rounds = played(app(functools.partial(constant, max_steps=2)), 3, config={"steps": 3})
    assert "warning" not in caplog.text
    assert_same(rounds[-1].model, trained_alone(constant))
    played(app(functools.partial(make, max_steps=2)), 1, config={"steps": 3})
    assert "past the trainer's max_steps" in caplog.text


def test_a_new_learning_rate_applies_at_the_same_point_of_the_schedule():
    runner = redpoll.LocalRunner(workers=0)
    run, rates = redpoll.Run(app(make), clients=1, config={"steps": 1}, runner=runner), []
    for r in run.rounds(3):
        rates.append(r.metrics["train.learning_rate"])
        run.config = {"steps": 1, "lr": 0.9}
    assert rates == pytest.approx([0.02, 0.8, 0.7])


def test_dropout_follows_the_seed_unless_that_is_secret(monkeypatch, caplog):
    noise = []

    def noisy(ctx):
        before, trainer = torch.rand(1).item(), make(ctx, lambda: network(0.5))
        noise.extend([before, torch.rand(1).item()])
        return trainer

    made = app(noisy)
    model, config = first_model(made), {"steps": 2}
    a, again, b = (called(made, "train", model, seed=s, config=config).model for s in (1, 1, 2))
    assert_same(a, again)
    assert_differ(a, b)
    noise.clear()
    a, b = (trained_secretly(made, model, monkeypatch, config=config).model for _ in range(2))
    assert_differ(a, b)
    assert len(set(noise)) == 4 and not caplog.records


def test_a_random_base_is_the_same_for_all_or_else_refused(monkeypatch):
    bases = []

    def net():
        bases.append(network())
        return with_lora(bases[-1])

    made = app(functools.partial(make, net=net))
    *_, last = played(made, 2, clients=2, config={"steps": 1})
    assert all("lora_" in name for name in last.model)
    assert all(torch.equal(base.lm_head.weight, bases[0].lm_head.weight) for base in bases)
    state = {}
    trained_secretly(made, last.model, monkeypatch, state=state)
    with pytest.raises(redpoll.BadValue, match="frozen base model differs"):
        trained_secretly(made, last.model, monkeypatch, state=state)


def test_a_model_that_clients_share_carries_nothing_between_them():
    def net():
        torch.manual_seed(0)
        return with_lora(network(0.2))

    options = {"train_sampling_strategy": "random", "bf16": True, "use_cpu": True}
    shared = app(lambda ctx: make(ctx, lambda: ctx.cache, **options))
    shared.setup(lambda ctx: net())
    own = app(lambda ctx: make(ctx, net, **options))
    a, b = (played(made, 2, clients=2, config={"steps": 2})[-1].model for made in (shared, own))
    assert_same(a, b)


def test_what_a_callback_freezes_stays_frozen_for_its_client_alone():
    class Freezing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 1:
                model.model.norm.requires_grad_(False)

    def freezing(ctx, net=network, **options):
        trainer = make(ctx, net, **options)
        trainer.add_callback(Freezing())
        return trainer

    # An evaluation must not convert the shared model either.
    options = {"evaluates": True, "bf16_full_eval": True, "use_cpu": True}
    shared = app(lambda ctx: freezing(ctx, lambda: ctx.cache, **options))
    shared.setup(lambda ctx: torch.manual_seed(0) and network())
    found = played(shared, 3, clients=2, config={"steps": 3})[-1].model
    assert_same(found, trained_alone(freezing))


def test_a_subclass_with_its_own_loader_and_evaluation():
    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(self.train_dataset, 2, True, collate_fn=flattened)

        def evaluate(self):
            return {"step": self.state.global_step, "of": self.state.max_steps}

    def flattened(rows):
        seen.extend(int(row["input_ids"][0]) for row in rows)
        tokens = torch.cat([row["input_ids"] for row in rows])[None]
        return {"input_ids": tokens, "labels": tokens}

    seen, args = [], transformers.TrainingArguments(max_steps=9)
    made = app(lambda ctx: Own(network(), args, None, texts(12), texts(5)))
    last = played(made, 3, config={"steps": 2})[-1]
    assert sorted(seen) == list(range(12)) != seen and last.samples == 4
    assert (last.metrics["evaluate.step"], last.metrics["evaluate.of"]) == (6, 9)


def test_the_export_of_a_base_that_pissa_has_changed():
    made = app(lambda ctx: make(ctx, lambda: ctx.cache))
    net, tokens = with_lora(network(), init_lora_weights="pissa"), texts(3)[2]["input_ids"][None]
    called(made, "export", called(made, "init", cache=net), Path.cwd(), cache=net)
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    loaded = peft.PeftModel.from_pretrained(base, Path.cwd())
    assert torch.equal(loaded(tokens).logits, net(tokens).logits)


def test_an_adapter_with_a_name_of_its_own_is_exported_as_any_other():
    network().save_pretrained("base")
    lora = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    base = functools.partial(transformers.LlamaForCausalLM.from_pretrained, "base")
    net, tokens = peft.get_peft_model(base(), lora, "site"), torch.arange(5)[None]
    made = app(lambda ctx: make(ctx, lambda: net))
    called(made, "export", first_model(made), Path("export").absolute())
    loaded = peft.PeftModel.from_pretrained(base(), "export")
    assert torch.equal(loaded(tokens).logits, net(tokens).logits)


def test_the_coordinator_needs_no_data_to_evaluate_on():
    made = app(lambda ctx: make(ctx, evaluates=not ctx.is_coordinator, eval_strategy="epoch"))
    assert "evaluate.loss" in played(made, 1)[0].metrics


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_plain_module_is_exported(has_adapter):
    def plain():
        return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))

    net, loaded, x = plain(), plain(), torch.ones(1, 2)
    if has_adapter:
        lora = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
        net = peft.get_peft_model(net, lora)
    made = app(lambda ctx: make(ctx, lambda: net))
    called(made, "export", first_model(made), Path.cwd())
    folder = "base" if has_adapter else "."
    safetensors.torch.load_model(loaded, f"{folder}/model.safetensors")
    if has_adapter:
        loaded = peft.PeftModel.from_pretrained(loaded, Path.cwd())
    assert torch.equal(loaded(x), net(x))


@pytest.mark.parametrize("saved", ["BertForMaskedLM", "BertModel"])
def test_a_base_is_exported_only_if_its_checkpoint_lacks_a_frozen_layer(saved):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    getattr(transformers, saved)(config).save_pretrained("bert")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    net = peft.get_peft_model(load("bert"), peft.LoraConfig(task_type="SEQ_CLS"))
    made = app(lambda ctx: make(ctx, lambda: net))
    for name in "a", "b":
        called(made, "export", first_model(made), Path(name))
    command("aggregate", "a", "b", "-o", "mean")
    # A masked language model has no pooler.
    lacks = saved == "BertForMaskedLM"
    assert Path("mean/base").exists() == lacks
    loaded = peft.PeftModel.from_pretrained(load("mean/base" if lacks else "bert"), "mean")
    tokens = texts(3)[2]["input_ids"][None]
    assert torch.equal(loaded(tokens).logits, net.eval()(tokens).logits)
    if lacks:
        load("bert").save_pretrained("b/base")
        assert "another base model" in command("aggregate", "a", "b", "-o", "mean", status=1)
        assert "cannot write .safetensor" in command(
            "aggregate", "a", "-o", "m.safetensor", status=1
        )


def test_a_misspelt_length_of_a_round_is_named(caplog):
    called(app(make), "init", client=None, index=None, config={"local_epochs": 2, "lr": 1})
    [warning] = caplog.messages
    assert warning.endswith("steps or epochs, and not its local_epochs")


def test_a_whole_model_is_exported_and_one_from_a_file_is_trained():
    made = app(make)
    redpoll.save(first_model(made), "first.safetensors")
    played(made, 1, model="first.safetensors", config={"steps": 9}, out="out")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("out/export")
    assert_same(loaded.state_dict(), trained_alone(make))


class Plain(torch.nn.Embedding):
    def forward(self, input_ids, labels):
        return {"loss": super().forward(input_ids).square().mean()}


def with_a_prompt():
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4
    )
    return peft.get_peft_model(network(), config)


def with_a_built_in_adapter():
    net = network()
    net.add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"]))
    return net


@pytest.mark.parametrize("net", [lambda: Plain(64, 2), with_a_prompt, with_a_built_in_adapter])
def test_other_kinds_of_model_go_on_from_round_to_round(net, caplog):
    made = app(functools.partial(make, net=net))
    [whole] = played(made, 1, config={"steps": 2}, out="out")
    assert_same(played(made, 2, config={"steps": 1})[-1].model, whole.model)
    assert_differ(whole.model, first_model(made))
    assert not any("q_proj" in name for name in whole.model)
    assert list(Path("out/export").glob("*model.safetensors"))
    assert ("loads as another model" in caplog.text) == (net is with_a_built_in_adapter)


def test_the_coordinator_needs_no_data():
    by_index = app(lambda ctx: make(ctx, data=lambda: [texts(3)][ctx.index]))
    # A worker's export has a client, but no index either.
    called(by_index, "export", first_model(by_index), Path.cwd(), client="north", index=None)
    assert Path("model.safetensors").exists()
    assert first_model(app(lambda ctx: make(ctx, data=lambda: None)))
    with pytest.raises(FileNotFoundError, match=r"leave the data out if ctx\.is_coordinator"):
        first_model(app(lambda ctx: Path(f"{ctx.client}.csv").read_text()))


def with_a_trained_norm():
    net = with_lora(network())
    net.base_model.model.model.norm.weight.requires_grad_()
    return net


@pytest.mark.parametrize(
    ("made", "config", "message"),
    [
        (lambda ctx: network(), {}, "must give a Trainer, not LlamaForCausalLM"),
        (lambda ctx: (it := make(ctx, max_steps=1)).train() and it, {}, "must not call trainer"),
        (make, {"steps": 1, "epochs": 1}, "both steps and epochs"),
        (make, {"epochs": 0.5}, "epochs must be a positive integer"),
        (functools.partial(make, auto_find_batch_size=True), {}, "auto_find_batch_size"),
        (functools.partial(make, net=with_a_trained_norm), {}, "norm.weight.*would be lost"),
    ],
)
def test_what_is_refused_before_the_first_round(made, config, message):
    with pytest.raises(redpoll.BadValue, match=message):
        called(app(made), "init", client=None, index=None, config=config)


def test_what_a_client_refuses():
    made, state = app(functools.partial(make, net=lambda: with_lora(network()))), {}
    with pytest.raises(redpoll.BadValue, match="does not match make's adapter"):
        called(made, "train", network().state_dict())
    model = first_model(app(make))
    with pytest.raises(redpoll.BadValue, match=r"ctx\.device is cuda:1"):
        called(app(functools.partial(make, use_cpu=True)), "train", model, device="cuda:1")
    called(app(make), "train", model, state=state, config={"steps": 1})
    with pytest.raises(redpoll.BadValue, match=r"trained with AdamW .* but now has SGD"):
        called(app(functools.partial(make, optim="sgd")), "train", model, state=state)


def test_making_an_app_imports_no_framework():
    python("""
        import sys, redpoll
        redpoll.compat.transformers.app(print), redpoll.compat.lightning.app(print)
        assert not {"torch", "transformers", "lightning", "pytorch_lightning"} & set(sys.modules)
    """)
