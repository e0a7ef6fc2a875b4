"""The page, in a real browser."""

import json
import re
import shutil
from pathlib import Path

import pytest
from browser import address, chromium, opened
from clients import APP, began, held
from fleets import Fleet
from helpers import ROOT, command, history, wait_until, write_history
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=\"document.title='hacked'\"></script>"
INK = """canvas => {
    const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    const colours = new Set();
    for (let at = 0; at < data.length; at += 4) {
        if (data[at + 3] == 255) colours.add(`rgb(${[...data.slice(at, at + 3)].join(", ")})`);
    }
    return [...colours];
}"""
# Gives each canvas the `labels` that have been drawn on it since it was last cleared.
RECORD_LABELS = """() => {
    const context = CanvasRenderingContext2D.prototype, {fillText, clearRect} = context;
    context.clearRect = function (...all) { this.canvas.labels = []; clearRect.apply(this, all); };
    context.fillText = function (...all) {
        this.canvas.labels?.push(String(all[0]));
        fillText.apply(this, all);
    };
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def fleet():
    with Fleet(app=APP) as fleet:
        yield fleet


def serve(fleet, *flags):
    return address(fleet.start("dashboard", "--listen=127.0.0.1:0", *flags))


def simulate(out, *flags, rounds=3):
    command("run", "app.py", "--clients=6", f"--rounds={rounds}", f"--out=runs/{out}", *flags)


def chart(page, title):
    return page.locator(f'.chart[data-title="{title}"]')


@pytest.mark.slow
def test_runs_share_a_chart(fleet, browser):
    simulate("one", "--config=x=1"), simulate("sweep/two", "--config=x=2", rounds=5)
    with opened(browser, serve(fleet)) as page:
        lines = chart(page, "train.x").locator(".u-series")
        expect(lines).to_have_text(["round5", "sweep/two2", "one1"])
        colours = page.locator(".run i").evaluate_all("all => all.map(i => i.style.background)")
        drawn = chart(page, "train.calls").locator("canvas").evaluate(INK)
        assert len(set(colours)) == 2 and set(colours) <= set(drawn)

        chart(page, "train.x").locator(".u-over").click(position={"x": 2, "y": 30})
        expect(page.locator("#round-number")).to_have_value("1")
        page.get_by_label("log scale").check()
        page.get_by_label("sweep/two").first.uncheck()
        expect(lines).to_have_text(["round3", "one1"])

        # Another run takes the folder.
        shutil.rmtree("runs/one"), simulate("one", "--config=x=7", rounds=2)
        expect(lines).to_have_text(["round2", "one7"])


def test_the_first_models_score_starts_its_curve(fleet, browser):
    simulate("one", "--evaluate-first")
    [title] = history("runs/one")[0]["metrics"]
    with opened(browser, serve(fleet)) as page:
        chart(page, title).locator(".u-over").hover(position={"x": 2, "y": 30})
        expect(chart(page, title).locator(".u-series").first).to_have_text("round0")


def test_stragglers_failures_and_poison_stand_out(fleet, browser):
    deeds = "{'1': 'time.sleep(1.5)', '2': 'dict()[\"no data\"]', '4': 'model[\"w\"] += 1000'}"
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
        assert (
            slow.filter(has_text="1").first.locator("i.slow").bounding_box()["width"]
            > track["width"] / 2
        )
        page.get_by_label("order").select_option("name")
        expect(rows.nth(4)).to_contain_text("4far")


@pytest.mark.slow
def test_a_live_run_and_its_fleet(fleet, browser):
    hold = held("b-2")
    run = fleet.run("--clients=a,b", "--rounds=3", "--dashboard=127.0.0.1:0")
    with opened(browser, address(run)) as page:
        expect(page.locator(".run")).to_contain_text("waiting for a, b to join")
        fleet.worker("a", "--kind=pi4", "--hardware=vulkan:0"), fleet.worker("b"), began("b-2")
        expect(page.locator(".run")).to_contain_text("round 2: train 1/2; still out: b")
        expect(page.locator(".run .live")).to_be_visible()
        expect(page.locator("#workers")).to_contain_text("api4freecpu:0, vulkan:0")
        expect(page.locator("#leases")).to_contain_text("ba run of")
        fleet.start("run", "app.py", "--manager", fleet.admin, "--clients=b", "--rounds=1")
        expect(page.locator("#queue")).to_contain_text("the one worker with the name b is leased")
        fleet.processes[-1].kill(), hold.unlink()
        run.ends(0)
        expect(page.locator("#trouble")).to_contain_text("has stopped")
        expect(page.locator("#round-number")).to_have_value("3")
        expect(page.locator(".run .live")).to_be_hidden()


def shows_rounds(chart, first, last):
    """Waits until the pointer finds these rounds at the chart's two edges."""
    area, legend = chart.locator(".u-over"), chart.locator(".u-series .u-value").first

    def round_at(share):
        area.hover(position={"x": 1 + share * (area.bounding_box()["width"] - 2), "y": 30})
        chart.evaluate("() => new Promise(requestAnimationFrame)")
        return legend.text_content()

    wait_until(lambda: (round_at(0), round_at(1)) == (str(first), str(last)), 30)


@pytest.mark.slow
def test_a_live_chart_follows_its_run_and_keeps_a_zoom(fleet, browser):
    holds = [held("0-4"), held("0-10")]
    run = fleet.start("run", "app.py", "--clients=1", "--rounds=20", "--out=runs/live")
    began("0-4")
    with opened(browser, serve(fleet)) as page:
        followed, zoomed = chart(page, "train.round"), chart(page, "train.calls")
        shows_rounds(followed, 1, 3)
        holds[0].unlink()
        shows_rounds(followed, 1, 9), shows_rounds(zoomed, 1, 9)

        box = zoomed.locator(".u-over").bounding_box()
        page.mouse.move(box["x"] + box["width"] * 0.2, box["y"] + 30), page.mouse.down()
        page.mouse.move(box["x"] + box["width"] * 0.8, box["y"] + 30, steps=5), page.mouse.up()
        shows_rounds(zoomed, 3, 7)

        page.evaluate(RECORD_LABELS)
        holds[1].unlink(), run.ends(0)
        shows_rounds(followed, 1, 20), shows_rounds(zoomed, 3, 7)
        # The metric is the round's number, so both axes end on it.
        assert followed.locator("canvas").evaluate("it => it.labels").count("20") == 2
        page.get_by_label("log scale").check()
        shows_rounds(zoomed, 3, 7)
        zoomed.locator(".u-over").dblclick()
        shows_rounds(zoomed, 1, 20)


def test_text_stays_text(fleet, browser):
    line = {
        "clients": [MARKUP, "__proto__"],
        "metrics": {f"train.{MARKUP}": 1e308, "train.__proto__": None, "train.tiny": 5e-324},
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
    simulate("one")
    url, token = serve(fleet, "--token-file=token"), Path("token").read_text().strip()
    with opened(browser, url) as page:
        page.get_by_label("Token").fill("wrong"), page.get_by_role("button").click()
        expect(page.locator("#trouble")).to_have_text("The token is wrong.")
        expect(page.locator("#runs")).to_be_hidden()
        page.get_by_label("Token").fill(token), page.get_by_role("button").click()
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
        expect(chart(page, "train.loss")).to_contain_text("round10000long9999")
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


def test_a_private_run_shows_its_epsilon_and_nothing_of_its_clients(fleet, browser):
    deed = "--config=in_train=ctx.client == '2' and dict()['no data']"
    simulate("one", "--privacy=noise=5,clip=1", deed)
    url = serve(fleet, "runs/one")
    with opened(browser, url) as page:
        expect(chart(page, "epsilon spent")).to_be_visible()
        expect(page.locator(".chart")).to_have_count(1)
        expect(page.locator("#clients .client")).to_have_count(0)
        expect(page.locator("body")).not_to_contain_text("no data")
        scraped = page.request.get(url.rstrip("/") + "/metrics").text()
    gauges = dict(re.findall(r"^redpoll_(\w+)\S* (\S+)$", scraped, re.M))
    assert gauges.keys() == {"run_live", "run_round", "run_epsilon"}
    assert float(gauges["run_epsilon"]) == history("runs/one")[-1]["epsilon"] > 1
