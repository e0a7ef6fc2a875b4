"""Today's processes understand what those of an earlier release have said, and say all of it still.

A later release may add entries and fields. It must not drop or change one that the sample has.
"""

import contextlib
import re
import zlib
from pathlib import Path

import pytest
from fleets import Fleet
from helpers import ROOT, command, history, wait_until
from samples import exchanges
from samples.exchanges import CASES, RealWorker, body_of, is_ordered, open_fleet, put, step_of
from wire import decoded, fields, message, named, schema_of

SAMPLE = ROOT / "tests/samples/wire-v1"
SCHEMA = schema_of((SAMPLE / "fleet.proto").read_text())

# Each of these names the entries whose values differ from one time or machine to the next.
FRAMES = r"^\.(id|size)|hook\.(run|coordinator|age|preamble|request)|(start|received|shared)\.id"
FRAMES += r"|(next|accepted)\.3|failure\.message|misfit|skipped\.\d"
LINES = r"time|seconds|timeline\.\w+\.\d+\.[12]|run|updates\.\w+\.\d|failures\.\w+"


def load(name):
    return exchanges.load(SAMPLE / f"{name}.json.gz")


def assert_kept(old, new, varies=None, path=""):
    """`new` has all that `old` has. Where `varies` matches a path's end, only the type counts."""
    assert type(new) is type(old), f"{path} was {old!r}, and is {new!r}"
    if varies and re.search(rf"(?:(?<=\.)|^)(?:{varies})$", path):
        return
    if isinstance(old, dict):
        for key in old:
            assert key in new, f"{path} has lost {key}"
            assert_kept(old[key], new[key], varies, f"{path}.{key}")
    elif path.endswith("capabilities"):
        assert set(old) <= set(new), f"{path} was {old!r}, and is {new!r}"
    elif isinstance(old, list | tuple):
        assert len(new) == len(old), f"{path} was {old!r}, and is {new!r}"
        for index, pair in enumerate(zip(old, new, strict=True)):
            assert_kept(*pair, varies, f"{path}.{index}")
    else:
        expected = pytest.approx(old, rel=1e-6) if isinstance(old, float) else old
        assert new == expected, f"{path} was {old!r}, and is {new!r}"


def readable(frames):
    """Each frame by its fields' names, with its values. A body that resumes is made whole."""
    whole = b""
    for encoded in frames:
        frame, body = named(SCHEMA, "Frame", encoded), body_of(encoded)
        hook = frame.get("hook", {})
        if hook:
            frame["preamble"], body = decoded(body[: hook["preamble"]]), body[hook["preamble"] :]
        if body:
            start = (hook.get("shared") or frame.get("done", {})).get("start", {})
            whole = whole[: start.get("offset", 0)] + body
            frame["data"] = decoded(whole) if whole.startswith(b"RPV") else whole
        else:
            frame.pop("data", None)
        yield frame


class BodyIds(dict):
    """The id of each recorded body today. A frame that resumes a body must name that id."""

    def learn(self, *frames):
        heads = (named(SCHEMA, "Frame", frame) for frame in frames)
        holders = (x.get("done") or x.get("hook", {}).get("shared", {}) for x in heads)
        old, new = (holder.get("start", {}).get("id") for holder in holders)
        if old and new:
            self[old] = new

    def renew(self, frame):
        for old, new in self.items():
            frame = frame.replace(old, new)
        return frame


def replay_to_a_worker(name, recorded, varies=""):
    """Sends the recorded requests, and checks the worker's profile and answers."""
    has_journal = Path("a/journal").exists()
    with open_fleet(SAMPLE, name) as fleet:
        worker, ids, answers = RealWorker(fleet, "a", CASES[name].worker), BodyIds(), []
        for old in recorded:
            answers.append(worker.ask(ids.renew(old["request"]), old["cut"])["answer"])
            ids.learn(old["answer"], answers[-1])
    old, new = (named(SCHEMA, "Profile", x) for x in (load(name)["profiles"]["a"], worker.profile))
    assert_kept(old, new, "devices|cores|memory")
    for old, new in zip(readable(x["answer"] for x in recorded), readable(answers), strict=True):
        if has_journal:
            # An answer from the journal names no code, since no app has run for it.
            old["done"].pop("code", None)
        assert_kept(old, new, FRAMES + varies)


def test_the_protocol_has_kept_its_fields_and_its_methods():
    old, new = (
        (folder / "fleet.proto").read_text() for folder in (SAMPLE, ROOT / "crates/redpoll-fleet")
    )
    assert_kept(schema_of(old), schema_of(new))
    assert all(line in new for line in re.findall(r"(?m)^ *(?:package|service|rpc) .*", old))


@pytest.mark.parametrize("name", CASES)
def test_a_worker_gives_the_recorded_answers(name):
    sample = load(name)
    put({path: content for path, content in sample["files"].items() if path.startswith("a/")})
    # Besides the ids of bodies, only a function's timings differ.
    replay_to_a_worker(name, sample["exchanges"]["a"], r"|^\.data\.\d" * (name == "functions"))
    if "saved.safetensors" in sample["files"]:
        assert Path("saved.safetensors").read_bytes() == sample["files"]["saved.safetensors"]
    if name == "offer":
        [shipped] = Path("apps").glob("*/files/app.py")
        assert shipped.read_text() == Path("app.py").read_text()
        assert "signed" in command("apps", "list", "apps")


@pytest.mark.parametrize("name", ["secure", "noised", "records"])
def test_a_worker_without_a_journal_answers_as_recorded_but_for_its_keys(name):
    sample = load(name)
    put({path: content for path, content in sample["files"].items() if "signing" in path})
    # Only a journal has the secrets for the recorded `mask` and `open`.
    hooks = [(x, fields(fields(x["request"])[17])) for x in sample["exchanges"]["a"]]
    calls = [x for x, hook in hooks if hook.get(7) not in (b"mask", b"open")]
    replay_to_a_worker(name, calls, r"|ticket\.(key|signature)|words")


def test_a_later_flower_message_asks_for_an_upgrade():
    calls = [x for x in load("flower")["exchanges"]["a"] if step_of(x["request"]) == exchanges.CALL]
    with open_fleet(SAMPLE, "flower") as fleet:
        worker = RealWorker(fleet, "a", CASES["flower"].worker)
        assert len(calls) == 2
        for call in calls:
            later = call["request"].replace(b"flower.message\x03\x01", b"flower.message\x03\x02")
            failure = named(SCHEMA, "Frame", worker.ask(later)["answer"])["failure"]
            assert re.search(rb"has version 2.*upgrade Redpoll", failure["message"])


def give_the_run_its_id(name, recorded):
    """Protected calls and tickets name the run. A copy of its folder would be another branch."""
    checkpoint = Path("out/resume/checkpoint")
    with open_fleet(SAMPLE, name) as fleet:
        exchanges.start_run(fleet, name)
        wait_until(checkpoint.exists)
    own = decoded(checkpoint.read_bytes())["content"]["id"].encode()
    for path in checkpoint, checkpoint.with_name("ledger"):
        body = path.read_bytes()[:-4].replace(own, recorded)
        path.write_bytes(body + zlib.crc32(body).to_bytes(4, "little"))


@pytest.mark.parametrize("name", CASES)
def test_a_coordinator_or_a_user_takes_the_recorded_answers(name):
    sample = load(name)
    if name in ("secure", "noised"):
        give_the_run_its_id(name, fields(fields(sample["exchanges"]["a"][0]["request"])[17])[1])

    def recorded_worker(worker):
        recorded, ids = sample["exchanges"][worker], BodyIds()
        ordered = (x for x in recorded if is_ordered(x["request"]))
        nothing = {"answer": message(f2=9, f3=b"RPV\1\1\0\0\0\0", f7=b""), "cut": None}

        def answer(request):
            if not is_ordered(request):
                return nothing
            old = next(ordered)
            ids.learn(old["request"], request)
            return {"answer": ids.renew(old["answer"]), "cut": old["cut"]}

        return sample["profiles"][worker], answer

    with open_fleet(SAMPLE, name) as fleet:
        logs, result = exchanges.play(
            fleet, name, {x: recorded_worker(x) for x in CASES[name].names}
        )
    assert_kept(sample["result"], result, LINES)
    for worker, log in logs.items():
        old, new = ([x["request"] for x in xs] for xs in (sample["exchanges"][worker], log))
        for pair in zip(*(readable(filter(is_ordered, x)) for x in (old, new)), strict=True):
            assert_kept(*pair, FRAMES)


def test_a_manager_gives_the_recorded_tokens_and_summaries():
    sample = load("manager")
    with Fleet() as fleet:
        answers = exchanges.ask_manager(fleet, sample["calls"])
    for (*_, kind), *pair in zip(sample["calls"], sample["answers"], answers, strict=True):
        old, new = (named(SCHEMA, kind, answer) for answer in pair)
        assert_kept(old, new, "secret|issued|address|seconds|seconds_left|reason")


CLAIMS = r"token|since|host|process|id_space|objection|detail|public|skipped\.\d"


def replay_through_a_store(words, states):
    """Puts what the coordinator wrote into a store, and checks what a worker writes there."""
    with open_fleet(SAMPLE, "store") as fleet:
        for number, state in enumerate(states):
            put(state, f"old-{number}")
            exchanges.revive(Path(f"old-{number}"))
            # A call comes last, after the values that it names.
            for path in sorted(state, key=lambda path: "train_calls" in path):
                if not exchanges.is_a_workers(path):
                    put({path: Path(f"old-{number}", path).read_bytes()})
            if number == 0:
                fleet.start(*words.split())
            for space in "replies", "workers":
                wait_until_stored(exchanges.stored(f"old-{number}", space), space)


def wait_until_stored(old, space):
    """A worker brings its claim up to date in its own time."""
    with contextlib.suppress(AssertionError):
        wait_until(lambda: is_kept(old, exchanges.stored(".", space), CLAIMS), 30)
    assert_kept(old, exchanges.stored(".", space), CLAIMS)


def is_kept(*arguments):
    with contextlib.suppress(AssertionError):
        assert_kept(*arguments)
        return True
    return False


@pytest.mark.parametrize(
    ("state", "words"),
    [(0, exchanges.OBJECTING_WORKER), (1, exchanges.REFUSING_WORKER)],
    ids=["objection", "refusal"],
)
def test_a_worker_turns_a_run_down_through_a_store(words, state):
    replay_through_a_store(words, [load("store")["states"][state]])


def test_a_worker_serves_a_shipped_app_through_a_store():
    sample = load("store")
    replay_through_a_store(exchanges.STORE_WORKER, sample["states"][2:])
    assert Path("a.safetensors").read_bytes() == sample["files"]["a.safetensors"]


def test_a_coordinator_posts_its_claim_its_offer_and_its_call_in_a_store():
    put(load("store")["states"][0], "old")
    with open_fleet(SAMPLE, "store") as fleet:
        fleet.start("run", "app.py", *exchanges.STORE_RUN.split())
        wait_until(lambda: exchanges.stored(".", "calls"))
        for space in "run", "calls", "shared":
            old, new = (exchanges.stored(folder, space).values() for folder in ("old", "."))
            for value in old:
                # The keys of shared values are random.
                [match] = (x for x in new if value.keys() <= x.keys())
                assert_kept(value, match, CLAIMS + r"|run|offer|id|from|shared|next\.3")


def test_a_report_has_kept_its_fields():
    sample = load("reports")
    put(sample["files"])
    prose = r"(without_noise|not_covered|notes)"
    assert_kept(sample["reports"], exchanges.reports(".", sample["reports"]), prose)


def test_a_history_has_kept_its_fields():
    put(load("reports")["files"], "old")
    old = history("old/fork")
    assert old[-1]["format"] == 1 and {"fork", "reset_state", "epsilon"} <= old[-1].keys()
    assert_kept(old, exchanges.play_fork("."), LINES)
