"""`--settings FILE`: a file gives what flags give, and a mistake in it is never silent."""

import json
from pathlib import Path

import pytest
from helpers import command, history, write
from studies import write_app

RUN = """
    # A study, with é in a comment
    app = "study/app.py"
    clients = ["a", "b", "c"]
    rounds = 2
    workers = 0
    evaluate_first = true
    same-code = false
    secure = true
    quorum = 1.0
    include = ["*.py", "help*"]

    [config]
    target = 2.0
    label = "7"
    place = "Zürich"
    layers = { sizes = [1, 2] }
"""


def settings_of(*arguments, out="out"):
    command("run", *arguments, f"--out={out}")
    return history(out)[0]["settings"] | {"rounds": [line["round"] for line in history(out)]}


def test_a_file_gives_what_its_flags_give_and_a_flag_overrides_it():
    write_app(), write("run.toml", RUN)
    config = {"target": 2.0, "label": "7", "place": "Zürich", "layers": {"sizes": [1, 2]}}
    flags = ["--clients=a,b,c", "--rounds=2", "--workers=0", "--evaluate-first", "--secure"]
    flags += ["--include=*.py", "--include=help*", f"--config={json.dumps(config)}"]
    expected = settings_of("study/app.py", *flags, out="flags")
    assert repr(settings_of("--settings", "run.toml")) == repr(expected)
    changed = ["--rounds", "1", "--config=target=5", "--include=app.py", "--settings=run.toml"]
    found = settings_of(*changed, write_app("other", step=2), out="changed")
    config["target"] = 5
    assert found == expected | {"rounds": [0, 1], "config": config, "include": ["app.py"]}
    assert history("changed")[1]["metrics"]["evaluate.error"] == pytest.approx(3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_gives_the_same(encoding):
    write_app(), write("clean.toml", RUN)
    text = Path("clean.toml").read_text().replace("\n", " \r\n\r\n")
    Path("windows.toml").write_bytes(text.encode(encoding))
    assert settings_of("--settings=windows.toml") == settings_of("--settings=clean.toml", out="2")


def test_every_command_takes_one():
    write("put.toml", 'value = "[1, 2]"\nkey = "k"\nname = "n"\nstore = "s"\nlog-format = "json"')
    command("--settings", "put.toml", "store", "put")
    write("ls.toml", "json = true")
    assert json.loads(command("store", "ls", "s", "n", "--settings=ls.toml"))
    assert json.loads(command("store", "get", "s", "n", "k")) == [1, 2]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("min-sample = 20", "has no setting min-sample: did you mean min-samples?"),
        ("Allow_Config = []", "did you mean allow-config?"),
        ("minsamples = 20", "did you mean min-samples?"),
        ("zzz = 1", "has no setting zzz"),
        ("[worker]\nmin-samples = 20", "its keys go at the top of the file"),
        ("[set]\ndata = 'x'\nmin-samples = 20", "set holds min-samples, which looks like the"),
        ("[set]\nMin_sample = 20", "holds Min_sample, which looks like the setting min-samples"),
        ('dir = "C:\\Users"', "Put a path with \\ in single quotes"),
        ("[budget]\nepsilon = 1\naudit = 'x'", "budget holds audit, which looks like"),
        ("min-samples = 20\nmin_samples = 2", "min-samples comes twice"),
        ("min-samples = 20\nmin-samples = 2", "line 2 is not TOML"),
        ("\njoin = redpoll://token@host", "line 2 is not TOML"),
        ("allow-queries = false", "allow-queries takes a value"),
        ("train-only = 'no'", "train-only is true or false"),
        ("min-samples = [1, 2]", "takes one value"),
        ("allow-config = ['a,b']", "has an item with a comma"),
        ("min-samples = 'many'", "invalid value 'many' for '--min-samples"),
        ("settings = 'site.toml'", "has no setting settings"),
        pytest.param("x = " + "[" * 100_000, "is not TOML", id="deep"),
        pytest.param("#" * (2 << 20), "at most 1 MiB", id="large"),
    ],
)
def test_a_mistake_is_named(text, words):
    write("site.toml", text)
    said = command("worker", "--store=store", "--apps=apps", "--settings=site.toml", status=2)
    assert words in said and "token@" not in said and not Path("store").exists()


def test_ask_and_evaluate_take_a_runs_file():
    write_app(), write("run.toml", RUN.replace("rounds = 2", "rounds = 2\nout = 'out'"))
    command("run", "--settings=run.toml")
    assert '"sum": 3' in command("ask", "--settings", "run.toml", "count", "--json")
    assert "error" in command("evaluate", "model.safetensors", "--settings=run.toml")
    ask = ["ask", "study/app.py", "count", "--clients=3", "--json", "--settings=run.toml"]
    write("run.toml", "compress = 'int8'\ntensorboard = true\n[asynchronous]\nevery = 2")
    assert '"sum": 3' in command(*ask)
    for text, words in [
        ("privacy = 'epsilon=1'", "`redpoll ask` has no setting privacy"),
        ("min-samples = 5", "has no setting min-samples"),
        ("[asynchronous]\nevery = 2\nsecure = true", "looks like the setting secure"),
    ]:
        write("run.toml", text)
        assert words in command(*ask, status=2)


def test_a_second_file_is_refused():
    write("a.toml", "min-samples = 20"), write("b.toml", "store = 's'")
    assert "given twice" in command("--settings=a.toml", "worker", "--settings=b.toml", status=2)


def test_a_missing_file_is_named():
    assert "site.toml" in command("worker", "--store=s", "--settings=site.toml", status=2)
