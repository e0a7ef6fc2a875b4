"""Starts dashboards and runs for them, and reads their charts as a user would."""

from browser import address
from helpers import command, wait_until

# Gives each canvas the `labels` that have been drawn on it since it was last cleared.
RECORD_LABELS = """{
    const context = CanvasRenderingContext2D.prototype, {fillText, clearRect} = context;
    context.clearRect = function (...all) { this.canvas.labels = []; clearRect.apply(this, all); };
    context.fillText = function (...all) {
        (this.canvas.labels ??= []).push([this.textAlign, String(all[0])]);
        fillText.apply(this, all);
    };
}"""
# Where a colour is on a chart: for each of `count` rounds, and for each place between two, the
# heights of its pixels, from 0 at the bottom to 1 at the top.
INK = """(chart, [colour, count]) => {
    const [canvas, area] = ["canvas", ".u-over"].map(part => chart.querySelector(part));
    const heights = x => {
        const height = area.offsetHeight;
        const {data} = canvas.getContext("2d").getImageData(x, area.offsetTop, 1, height);
        const isNear = y => data[4 * y + 3] > 100 && colour.match(/\\d+/g).every(
            (part, index) => Math.abs(part - data[4 * y + index]) < 30);
        return [...Array(height).keys()].filter(isNear).map(y => 1 - y / height);
    };
    return Array.from({length: 2 * count - 1}, (_, index) =>
        heights(area.offsetLeft + Math.round((area.offsetWidth - 1) * index / (2 * count - 2))));
}"""


def serve(fleet, *flags):
    return address(fleet.start("dashboard", "--listen=127.0.0.1:0", *flags))


def simulate(out, *flags, rounds=3, clients=6, status=0):
    flags = [f"--clients={clients}", f"--rounds={rounds}", f"--out=runs/{out}", *flags]
    return command("run", "app.py", *flags, status=status)


def chart(page, title):
    found = page.locator(f'.chart[data-title="{title}"]')
    found.scroll_into_view_if_needed()
    found.locator("canvas").wait_for()
    return found


def run_row(page, name):
    return page.locator(".run").filter(has=page.get_by_label(name, exact=True))


def colour_of(row):
    return row.locator(".swatch").first.evaluate("it => getComputedStyle(it).borderTopColor")


def point_at(chart, across, down=0.5):
    """Moves the pointer to these shares of the chart's area."""
    area = chart.locator(".u-over")
    box = area.bounding_box()
    area.hover(position={"x": 1 + across * (box["width"] - 2), "y": 1 + down * (box["height"] - 2)})


def shows_rounds(chart, first, last):
    """Waits until the pointer finds these rounds at the chart's two edges."""

    def round_at(share):
        point_at(chart, share)
        chart.evaluate("() => new Promise(requestAnimationFrame)")
        return chart.locator(".readout .quiet").text_content()

    wait_until(lambda: (round_at(0), round_at(1)) == (f"round {first}", f"round {last}"), 30)


def drag(chart, start, end):
    mouse = chart.page.mouse
    point_at(chart, start), mouse.down()
    box = chart.locator(".u-over").bounding_box()
    mouse.move(box["x"] + box["width"] * end, box["y"] + 30, steps=5), mouse.up()


def record_labels(page):
    page.add_init_script(RECORD_LABELS), page.reload()


def value_labels(chart):
    """The labels of the vertical axis, from the bottom."""
    labels = chart.locator("canvas").evaluate("it => it.labels ?? []")
    return [text for align, text in labels if align == "right" and text]
