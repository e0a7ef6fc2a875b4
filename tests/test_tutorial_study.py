"""docs/tutorial-study.md, with its snippets as they stand. Only the ports are free ones instead."""

import hashlib
import os
import re
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import redpoll
from fleets import Fleet
from helpers import REDPOLL, ROOT, history, run
from redpoll._loading import app as load_app

PAGE = (ROOT / "docs/tutorial-study.md").read_text()
SITES = ["north", "south", "east"]


def snippets(language):
    found = re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)
    return [re.sub(r"127\.0\.0\.1:740\d", "127.0.0.1:0", text) for text in found]


class Terminal:
    """A shell in one of the page's folders. `variables` are those that its user has set."""

    def __init__(self, fleet, folder):
        self.fleet, self.folder = fleet, Path(folder).absolute()
        self.variables = {"PATH": f"{Path(REDPOLL[0]).parent}:{os.defpath}"}

    def run(self, lines):
        return run(["bash", "-ec", lines], cwd=self.folder, env=os.environ | self.variables)

    def start(self, line):
        """The command takes the shell's place, so the fleet ends it by its own process id."""
        line = f'cd "$0"; exec {line.rstrip().removesuffix("&")}'
        env = os.environ | self.variables
        return self.fleet.start(line, self.folder, program=["bash", "-ec"], env=env)

    def read(self, name):
        return (self.folder / name).read_text()


def test_the_app_needs_only_numpy_and_has_the_errors_that_the_page_gives():
    (code,) = snippets("python")
    assert re.findall(r"^\s*(?:import|from) (\w+)", code, re.M) == ["numpy", "redpoll"]
    Path("line.py").write_text(code)
    app = load_app("line.py")

    def last_error(**settings):
        *_, last = redpoll.Run(app, SITES, runner=redpoll.LocalRunner(0), **settings).rounds(10)
        return last.metrics["test.error"]

    assert f"it falls to {last_error():.2f}." in PAGE
    terms = {
        "secure": redpoll.Secure(min="all"),
        "privacy": redpoll.Privacy(epsilon=8, clip=0.4, rounds=10),
    }
    errors = []
    for key in range(40):
        Path(f"{key}.key").write_bytes(bytes([key]) * 32)
        errors.append(last_error(privacy_key=f"{key}.key", **terms))
    assert 0.25 < np.median(errors) < 0.75 and "ends near 0.5" in PAGE


@pytest.mark.slow
def test_the_study():
    (folders, plain, rehearsal, identity, peers, study, copy, worker, offers, approve, *reports) = (
        snippets("sh")
    )
    lead_report, site_report = reports
    with Fleet() as fleet:
        lead = Terminal(fleet, Terminal(fleet, ".").run(folders + "pwd").strip())
        (lead.folder / "app.py").write_text(*snippets("python"))
        assert "round 10/10" in lead.run(plain)
        assert "round 10/10  epsilon 7.99" in lead.run(rehearsal)

        sites = [Terminal(fleet, f"study/{name}") for name in SITES]
        for site in sites:
            site.variables["SITE"] = site.run(identity + "echo $SITE").splitlines()[-1]
        for site in sites:
            site.run(peers)

        coordinator, workers = lead.start(study), []
        digest = coordinator.says(r"shipping app ([0-9a-f]{64})")[1]
        for site in sites:
            site.run(copy)
            workers.append(site.start(worker))
        dashboard = coordinator.says(r"the dashboard is at (http://127.0.0.1:\d+/)")[1]
        with urllib.request.urlopen(dashboard, timeout=60) as page:
            assert page.headers.get_content_type() == "text/html"

        for site, process in zip(sites, workers, strict=True):
            process.says("waits for approval")
            assert re.search(rf"^{digest[:8]}\w* +waiting", site.run(offers), re.M)
            assert "round 1/10" not in coordinator.log, "training has not waited for this site"
            site.variables["DIGEST"] = digest[:8]
            assert "def careful_steps" in site.run(approve)
        for process in [coordinator, *workers]:
            process.ends(0, 120)

        rounds = history(lead.folder / "runs/study")
        assert len(rounds) == 10 and set(rounds[-1]["metrics"]) == {"server.pace", "test.error"}
        model = (lead.folder / "runs/study/model.safetensors").read_bytes()
        facts = [digest, hashlib.sha256(model).hexdigest(), "7.9903 spent of 8"]
        lead.run(lead_report)
        report = lead.read("report.txt")
        assert all(text in report for text in [*facts, *snippets("text")])
        assert report.count("it checks against the run") == len(SITES)
        for site in sites:
            assert (site.folder / "model.safetensors").read_bytes() == model
            site.run(site_report)
            assert all(text in site.read("report.txt") for text in facts)

        # The budgets are spent, so the same sites give a second study nothing.
        second = lead.start(study.replace("runs/study", "runs/second"))
        second.says("shipping app")
        for site in sites:
            site.run(copy.replace("runs/study", "runs/second"))
            site.start(worker)
        second.says("is turned away: .*budget")
        assert "round 1/10" not in second.log
