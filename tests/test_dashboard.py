"""The dashboard's table of runs, its rounds and its fleet, in a real browser."""

import csv
import json
import re
import shutil
from pathlib import Path
from traceback import format_exc

import numpy as np
import pytest
import redpoll
from browser import opened
from clients import APP, began, held
from dashboards import chart, colour_of, run_row, serve, shows_rounds, simulate
from fleets import Fleet
from helpers import ROOT, history, write, write_history
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=\"document.title='hacked'\"></script>"


@pytest.fixture
def fleet():
    with Fleet(app=APP) as fleet:
        yield fleet


def train_here(name, rounds=3, **settings):
    """A run in this process, whose loss is its config's `lr`."""
    app = redpoll.App()
    app.train(lambda model, ctx: (model, 1, {"loss": ctx.config["lr"]}))
    settings |= {"model": np.zeros(1), "out": f"runs/{name}", "runner": redpoll.LocalRunner(0)}
    run = redpoll.Run(app, 2, **settings)
    list(run.rounds(rounds))
    return run


def names(page):
    return page.locator(".run label b")


def test_settings_and_what_differs(fleet, browser):
    long = list(range(1000))
    train_here("a", config={"lr": 0.1, "epochs": 2, "k": "1", "long": long}, seed=2**64 - 1)
    config = {"lr": 0.5, "epochs": 2, "k": 1, "long": [*long, 0]}
    run = train_here("b", config=config, seed=2**64 - 2, strategy="fedadam")
    with opened(browser, serve(fleet) + "?run=a&run=b") as page:
        table = page.locator("#differences")
        expect(table.locator("thead th")).to_have_text(
            ["What differs", "strategy", "seed", "config.k", "config.long", "config.lr"]
        )
        one, other = (table.locator("tbody tr").nth(n).locator("td") for n in (0, 1))
        expect(one).to_have_text(["fedavg", str(2**64 - 1), '"1"', re.compile("hash"), "0.1"])
        expect(other.first).to_contain_text("fedadam")
        expect(page.locator(".shared").first).to_contain_text("clients 2config.epochs 2")
        run.config["lr"] = 0.25
        list(run.rounds(4))
        expect(other.last).to_have_text("0.25")
        page.get_by_label("b", exact=True).uncheck()
        expect(page.locator(".shared").first).to_contain_text("strategy fedavg")


def test_the_view_is_in_the_address(fleet, browser):
    for name in ["a&b=c", "ü #1", "third", "fourth", "fifth"]:
        train_here(name, rounds=8, config={"lr": 0.1})
    url = serve(fleet, "--token-file=token")
    token = f"#token={Path('token').read_text().strip()}"
    with opened(browser, url + token) as page:
        expect(page.locator(".run :checked")).to_have_count(4)
        page.get_by_label("Tick the listed runs").check()
        page.get_by_label("Tick the listed runs").uncheck()
        for name in ["third", "ü #1", "a&b=c"]:
            page.get_by_label(name, exact=True).check()
        page.get_by_label("third", exact=True).uncheck()
        page.locator("#round-run").select_option("a&b=c"), page.locator("#round-number").fill("5")
        page.get_by_label("from").fill("2"), page.get_by_label("to", exact=True).fill("6")
        page.get_by_label("log scale").check(), page.get_by_label("order").select_option("slowest")
        page.get_by_role("button", name="run", exact=True).click()
        page.get_by_label("Filter").fill("finished")
        shared, colour = page.evaluate("location.href"), colour_of(run_row(page, "ü #1"))
    assert "token" not in shared
    with opened(browser, shared + token) as page:
        page.reload()
        expect(page.locator("#legend button")).to_have_text(["ü #1", "a&b=c"])
        expect(page.locator("#round-summary")).to_contain_text("Round 5:")
        expect(page.locator("#round-run")).to_have_value("a&b=c")
        expect(page.get_by_label("order")).to_have_value("slowest")
        expect(page.get_by_label("Filter")).to_have_value("finished")
        expect(page.get_by_label("log scale")).to_be_checked()
        expect(names(page)).to_have_text(["a&b=c", "fifth", "fourth", "third", "ü #1"])
        shows_rounds(chart(page, "train.loss"), 2, 6)
        assert colour_of(run_row(page, "ü #1")) == colour
        page.goto(url + "?run=gone&run=third&of=gone&round=-1&from=9&to=x&order=x&sort=x")
        expect(page.locator("#round-summary")).to_contain_text("Round 8:")


def test_the_table_sorts_filters_and_downloads(fleet, browser):
    formula = '=HYPERLINK("x","y")'
    train_here(formula, config={"lr": 10, "note": "@SUM(1)", "=key": 'a,"b"\n+c;-d'})
    train_here("süd", config={"lr": -2.5, "note": "-1"}, seed=2**64 - 1)
    train_here("nan", config={"lr": float("nan")}), train_here("nine", config={"lr": 9})
    with opened(browser, serve(fleet)) as page:
        by_loss = page.get_by_role("button", name="train.loss")
        by_loss.click(), expect(names(page)).to_have_text(["süd", "nine", formula, "nan"])
        by_loss.click(), expect(names(page)).to_have_text([formula, "nine", "süd", "nan"])
        page.get_by_label("Filter").fill("LR=9 finished")
        expect(names(page)).to_have_text(["nine"])
        page.get_by_label("Filter").fill("note=")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").click()
        with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
            first, second = csv.DictReader(file)
    assert (first["run"], first["config.note"]) == ("'" + formula, "'@SUM(1)")
    assert first["config.=key"] == "a,\"b\"\n'+c;'-d"
    assert (second["run"], second["state"], second["round"]) == ("süd", "finished", "3")
    assert (second["train.loss"], second["config.lr"]) == ("-2.5", "-2.5")
    assert (second["config.note"], second["seed"]) == ('\'"-1"', str(2**64 - 1))


@pytest.mark.parametrize("width", [1280, 360])
def test_many_runs_with_long_names_stay_readable(fleet, browser, width):
    for n in range(25):
        name = f"runs/chest-xray-resnet18-fedadam-dirichlet-0.1-learning-rate-sweep-{n:02}"
        write_history(name, [{"metrics": {"train.loss": n + 1 / (r + 3)}} for r in range(5)])
    with opened(browser, serve(fleet) + "?run=", viewport={"width": width, "height": 700}) as page:
        page.get_by_label("Filter").fill("sweep-1")
        expect(names(page)).to_have_count(10)
        page.get_by_label("Tick the listed runs").check()
        legend, drawn = page.locator("#legend button"), chart(page, "train.loss")
        expect(legend).to_have_count(10), expect(drawn.locator(".value")).to_have_count(10)
        assert sorted(x.strip() for x in legend.all_text_contents()) == [
            f"…1{n}" for n in range(10)
        ]
        assert len({colour_of(entry) for entry in legend.all()}) == 10
        height = drawn.locator("canvas").bounding_box()["height"]
        for part in (drawn.locator(".readout"), page.locator("#legend")):
            assert part.bounding_box()["height"] < height / 2
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.get_by_label("Filter").fill(""), page.get_by_label("Tick the listed runs").check()
        expect(legend).to_have_count(24)
        pens = "all => all.map(it => getComputedStyle(it).borderTop)"
        assert len(set(legend.locator(".swatch").evaluate_all(pens))) == 24


@pytest.mark.slow
def test_stragglers_failures_and_poison_stand_out(fleet, browser):
    deeds = "{'1': 'time.sleep(4)', '2': 'dict()[\"no data\"]', '4': 'model[\"w\"] += 1000'}"
    flags = ["--quorum=0.5", "--strategy=median", "--workers=3"]
    simulate("one", *flags, f"--config=in_train=exec({deeds}.get(ctx.client, ''))", rounds=1)
    with opened(browser, serve(fleet, "runs/one")) as page:
        rows = page.locator("#clients .client")
        expect(rows).to_have_count(6)
        failed, far, slow = (
            rows.filter(has=page.locator(f".tag.{x}")) for x in ("failed", "far", "slow")
        )
        expect(failed).to_contain_text("KeyError: 'no data'")
        expect(rows.nth(0)).to_have_text(failed.text_content())
        expect(far.filter(has_text="173")).to_contain_text("4far")
        track = rows.nth(0).locator(".track").first.bounding_box()
        bar = slow.filter(has_text="1slow in train").locator("i.slow").first
        [line] = history("runs/one")
        _, start, end, _ = line["timeline"]["1"][0]
        share = (end - start) / line["seconds"]
        assert bar.bounding_box()["width"] == pytest.approx(share * track["width"], abs=1)
        page.get_by_label("order").select_option("by name")
        expect(rows.nth(4)).to_contain_text("4far")


WARMING_UP = """
    import functools, time
    import numpy as np, redpoll

    app = redpoll.App()
    app.init(lambda ctx: np.zeros(3))
    warm_up = functools.cache(lambda hook: time.sleep(2))

    @app.train
    def train(model, ctx):
        warm_up("train")
        return model + (1e300 if ctx.client == "7" else 1), 1

    @app.evaluate
    def evaluate(model, ctx):
        time.sleep(3 if ctx.client == "5" else 0)
        return redpoll.Score(1)
"""


@pytest.mark.slow
def test_tags_are_true(fleet, browser):
    write("app.py", WARMING_UP), simulate("one", "--workers=2", clients=8, rounds=1)
    [line] = history("runs/one")
    assert sorted(name for name, hook in line["first_calls"] if hook == "train") == ["0", "1"]
    assert list(line["distances"].values()) == pytest.approx(
        np.array([1] * 7 + [7]) * 3**0.5 * 1e300 / 8
    )
    with opened(browser, serve(fleet) + "?order=by+name") as page:
        tags = page.locator("#clients .client > :first-child")
        expect(tags).to_contain_text(["0", "1", "5slow in evaluate", "7far"])
        for first in (tags.nth(0), tags.nth(1)):
            (
                expect(first).to_contain_text("first call"),
                expect(first).not_to_contain_text("in train"),
            )
        expect(page.locator(".tag.far")).to_have_count(1)


DEEP = """
    def deep(calls):
        return deeper(calls - 1) if calls else {}["the cause"]

    def deeper(calls):
        try:
            return deep(calls)
        except KeyError as error:
            raise ValueError("no column\\n  age") from error
"""


@pytest.mark.slow
def test_the_exception_comes_first_and_its_traceback_stays_where_it_is(fleet, browser):
    write("app.py", DEEP + APP)
    hold, deed = held("a-2"), "--config=in_train=ctx.client == 'b' and deep(9)"
    flags = ["--clients=a,b", "--rounds=4", "--quorum=0.5", "--out=runs/one"]
    fleet.start("run", "app.py", *flags, deed), began("a-2")
    with opened(browser, serve(fleet)) as page:
        cause = page.locator("#clients .cause")
        expect(cause.locator("pre").first).to_have_text("ValueError: no column\n  age")
        cause.get_by_text("Traceback", exact=True).click()
        traceback = cause.locator("details pre")
        expect(traceback).to_contain_text("KeyError: 'the cause'")
        traceback.evaluate("it => it.scrollTop = 50"), hold.unlink()
        expect(page.locator("#round-summary")).to_contain_text("Round 4:")
        expect(traceback).to_be_visible()
        assert traceback.evaluate("it => it.scrollTop") == 50


def test_a_clients_exception_is_in_sight_when_a_round_hook_has_failed_of_it(fleet, browser):
    app = redpoll.App()
    app.train(lambda model, ctx: {}["age"])
    app.round(lambda model, server: server.train(model).aggregate())
    run = redpoll.Run(app, ["a"], model=np.zeros(1), out="runs/a", runner=redpoll.LocalRunner(0))
    with pytest.raises(redpoll.RoundFailed):
        list(run.rounds(1))
    with opened(browser, serve(fleet)) as page:
        first = page.locator(".run .cause pre").first
        expect(first).to_contain_text("the quorum is 1 client a: KeyError: 'age'")
        expect(first).not_to_contain_text("File")


def test_the_exceptions_of_a_group_come_first(fleet, browser):
    try:
        raise ExceptionGroup("both", [KeyError("a"), ValueError("b")])
    except ExceptionGroup:
        write_history("runs/one", [{"failures": {"0": format_exc()}}])
    with opened(browser, serve(fleet)) as page:
        expect(page.locator(".cause pre").first).to_have_text(
            "ExceptionGroup: both (2 sub-exceptions)\nKeyError: 'a'\nValueError: b"
        )


def test_selected_text_stays_selected(fleet, browser):
    fleet.start_manager().worker("north")
    with opened(browser, serve(fleet, "--manager", fleet.admin)) as page:
        cell = page.locator("#workers").get_by_text("north")
        cell.dblclick(position={"x": 10, "y": 10}), fleet.worker("east")
        age = page.locator("#workers tr", has_text="north").locator("td").last
        expect(page.locator("#workers tbody tr")).to_have_count(2)
        expect(age).not_to_have_text(age.text_content())
        assert page.evaluate("String(getSelection())").strip() == "north"


def test_text_stays_text(fleet, browser):
    line = {
        "clients": [MARKUP, "__proto__"],
        "metrics": {
            f"train.{MARKUP}": 1e308,
            "train.__proto__": None,
            "train.tiny": 5e-324,
            "constructor": 1,
        },
        "failures": {"constructor": MARKUP},
        "distances": {MARKUP: None, "__proto__": 1},
    }
    write_history(Path("runs", MARKUP.replace("/", "")), [line, line])
    fleet.start_manager().worker(MARKUP, f"--kind=<b>{MARKUP}", "--dir=odd")
    with opened(browser, serve(fleet, "--manager", fleet.admin)) as page:
        for place in ("#charts", ".cause", "#clients", "#workers"):
            expect(page.locator(place)).to_contain_text(MARKUP)
        expect(page.locator("#clients .client")).to_have_count(3)
        page.get_by_label("log scale").check()
        assert page.locator("main img, main script").count() == 0 and page.title() == "Redpoll"
        fleet.manager.kill()
        expect(page.locator("#fleet-summary")).to_contain_text("cannot reach")


def test_a_token(fleet, browser):
    train_here("one", config={"lr": 1})
    url, token = serve(fleet, "--token-file=token"), Path("token").read_text().strip()
    with opened(browser, url) as page:
        page.get_by_label("Token").fill("wrong"), page.get_by_role("button", name="Open").click()
        expect(page.locator("#trouble")).to_have_text("The token is wrong.")
        expect(page.locator("#runs")).to_be_hidden()
        page.get_by_label("Token").fill(token), page.get_by_role("button", name="Open").click()
        expect(page.locator(".run")).to_contain_text("round 3")
    with opened(browser, f"{url}#token={token}") as page:
        expect(page.locator(".run")).to_contain_text("round 3")
        assert token not in page.url


def test_many_rounds_and_many_clients(fleet, browser):
    write_history("runs/long", ({"metrics": {"train.loss": n}} for n in range(10_000)))
    names = [f"board-{n}" for n in range(1000)]
    distances = {name: 1 + 9 * (name == "board-777") for name in names}
    write_history("runs/wide", [{"clients": names, "distances": distances}])
    with opened(browser, serve(fleet)) as page:
        expect(chart(page, "train.loss")).to_contain_text("round 10000long 9999")
        page.locator("#round-run").select_option("wide")
        rows = page.locator("#clients .client")
        expect(rows).to_have_count(50), expect(rows.first).to_contain_text("board-777far")
        page.get_by_role("button", name="Show more").click()
        expect(rows).to_have_count(1000)


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
@pytest.mark.slow
def test_light_and_dark_and_a_phone(fleet, browser, scheme, width):
    shutil.copytree(ROOT / "tests/samples/v1/run", "runs/" + "a-long-name-" * 8)
    fleet.start_manager().worker("a")
    url, size = serve(fleet, "--manager", fleet.admin), {"width": width, "height": 700}
    with opened(browser, url, color_scheme=scheme, viewport=size) as page:
        expect(page.locator("#clients .client")).to_have_count(3)
        expect(page.locator("#workers")).to_contain_text("cpu:0")
        expect(page.locator("canvas").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        style = page.evaluate("({...getComputedStyle(document.body)})")
        ink, paper = (sum(json.loads(f"[{style[x][4:-1]}]")) for x in ("color", "backgroundColor"))
        assert (paper - ink if scheme == "light" else ink - paper) > 500
