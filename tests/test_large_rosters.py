"""A checkpoint holds what has changed for its clients, and a table beside it holds the rest."""

import shutil
from pathlib import Path

import pytest
import redpoll
from helpers import ROOT, bits, command, history
from samples.roster import NAMES, play
from studies import write_app


def tables(out="out"):
    return sorted(Path(out, "resume").glob("table-*"))


def calls_by_the_history(out):
    """The model that the run's picks give, if each client's count of its calls was kept."""
    calls, w = {}, 0
    for line in history(out):
        for name in line.get("reset_state", []):
            del calls[name]
        calls |= {name: calls.get(name, 0) + 1 for name in line["clients"]}
        w += sum(calls[n] + int(n[6:]) / 1000 for n in line["clients"]) / len(line["clients"])
    assert max(calls.values()) > 1
    return pytest.approx(w)


def test_a_round_does_not_write_every_client_again():
    many = [f"phone-{number}" for number in range(20_000)]
    play("out", 2, many, 0.0001)
    [table] = tables()
    play("out", 5, many, 0.0001)
    assert tables() == [table]
    assert Path("out/resume/checkpoint").stat().st_size < 3000 < 300_000 < table.stat().st_size


@pytest.mark.slow
def test_state_lasts_through_resumes_new_tables_a_reset_and_a_backup():
    seen = set()
    for last in (1, 2, 12):
        play("out", last, fraction=0.05)
        [table] = tables()
        seen.add(table)
    assert len(seen) == 2
    command("backup", "out", "backup")
    assert play("backup", 14, fraction=0.05).model["w"] == calls_by_the_history("backup")
    first = history("out")[0]["clients"][0]
    play("out", 13, fraction=0.05, reset_state=[first])
    assert play("out", 14, fraction=1).model["w"] == calls_by_the_history("out")
    assert history("out")[12]["reset_state"] == [first]


def test_a_changed_roster_is_noticed_and_a_small_one_needs_no_table(caplog):
    changed = [*NAMES[:-1], "tablet"]
    for last, clients in enumerate([NAMES, changed, changed, NAMES[:3]], 1):
        play("out", last, clients)
    swapped, shrunk = caplog.messages
    assert swapped.endswith(f'clients has gained 1 ("tablet") and lost 1 ("{NAMES[-1]}")')
    assert 'clients has lost 997 ("phone-3", ' in shrunk and shrunk.endswith('"phone-7", ...)')
    assert ["changes" in line for line in history("out")] == [False, True, False, True]
    assert not tables()


@pytest.mark.parametrize(
    "clients, said",
    [
        (3, f"clients was a list of {len(NAMES)} and is now 3"),
        (NAMES[::-1], "clients has the same items, reordered or repeated"),
    ],
    ids=["a count", "reversed"],
)
def test_a_warning_does_not_spell_out_a_large_roster(caplog, clients, said):
    play("out", 1, NAMES), play("out", 2, clients)
    [warning] = caplog.messages
    assert warning.endswith(said)


def test_a_lost_or_damaged_table_is_refused():
    play("out", 1)
    [table] = tables()
    table.write_bytes(table.read_bytes().replace(b"phone-7", b"phone-8"))
    with pytest.raises(redpoll.Error, match=f"{table.name}.*damaged"):
        play("out", 2)
    table.unlink()
    with pytest.raises(redpoll.RunError, match=f"{table.name} is missing"):
        play("out", 2)


@pytest.mark.slow
def test_the_sample_goes_on_to_the_same_bits():
    shutil.copytree(ROOT / "tests/samples/table-v1", "out")
    assert len(tables()) == 1
    play("new", 2)
    old, new = (play(out, 3, fraction=1).model for out in ("out", "new"))
    assert bits(old) == bits(new)


def test_a_query_finds_the_clients_of_a_large_run():
    app, clients = write_app(), ",".join(f"phone-{number}" for number in range(1000))
    flags = ["--out=out", "--workers=0"]
    command("run", app, f"--clients={clients}", "--rounds=1", "--fraction=0.002", *flags)
    assert tables() and '"sum": 1000' in command("ask", app, "count", "--json", *flags)
