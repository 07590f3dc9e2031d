"""Helpers that write workdirs by hand, and read a report as a tree."""

import dataclasses
import html.parser
import json

from vlp_jax.cli import main


@dataclasses.dataclass
class Node:
    """An element of a page."""

    name: str
    attributes: dict
    children: list = dataclasses.field(default_factory=list)

    @property
    def text(self):
        return "".join(child if isinstance(child, str) else child.text for child in self.children)

    def all(self, selector=""):
        """Return the nodes below this one that match "tag", ".class" or "tag.class"."""
        name, _, css_class = selector.partition(".")
        matches = []
        for child in (child for child in self.children if isinstance(child, Node)):
            if name in ("", child.name) and css_class in ("", *child.attributes.get("class", "").split()):
                matches.append(child)
            matches += child.all(selector)
        return matches

    def section(self, name):
        return next(node for node in self.all("section") if node.attributes["id"] == name)

    def rows(self):
        return {row.children[0].text: [cell.text for cell in row.children[1:]] for row in self.all("tr")}

    def charts(self):
        return {chart.all("b")[0].text: chart for chart in self.all(".chart")}


class _Parser(html.parser.HTMLParser):
    def handle_starttag(self, tag, attributes):
        self.open[-1].children.append(node := Node(tag, dict(attributes)))
        self.open += [] if tag in ("img", "meta") else [node]

    def handle_endtag(self, tag):
        assert self.open.pop().name == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


def parsed(text):
    parser = _Parser()
    parser.open = [Node("", {})]
    parser.feed(text)
    (root,) = parser.open
    return root


def report(out, *arguments):
    assert main(["report", *map(str, arguments), f"--out={out}"]) == 0
    return parsed(out.read_text(encoding="utf-8"))


def write_run(folder, scores=(10, 30, 20), tables=None, data="", **settings):
    """Write a run that is planned for 30 steps, with a score every ten. `tables` has rows of predictions, by name."""
    folder.mkdir(parents=True)
    entries = []
    for step in range(5, 10 * len(scores) + 1, 5):
        entry = {"train/loss": 10 / step, "train/itm/main/loss": 1 / step, "train/examples_per_second": 100 + step}
        if step % 10 == 0:
            so_far = [score or 0 for score in scores[: step // 10]]
            entry |= {"val/acc": scores[step // 10 - 1], "val/chance": 1, "best_score": max(so_far)}
        entries.append(json.dumps({"step": step} | entry) + "\n")
    (folder / "metrics.jsonl").write_text("".join(entries))
    saved = {name: {"rows": len(rows), "examples": len(rows)} for name, rows in (tables or {}).items()}
    documents = {
        "config.json": {"recipe": "mine", "seed": 0, "steps": 30, "optimizer": {"learning_rate": 0.1}} | settings,
        "eval.json": {"val": {"chance": 1, "acc": scores[-1]}},
        "eval_info.json": {"val": {"step": 10 * len(scores), "metric": "acc", "data": str(data), "predictions": saved}},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    for name, rows in (tables or {}).items():
        (folder / "predictions").mkdir(exist_ok=True)
        (folder / "predictions" / f"val.{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def assert_examples_are_drawn(folder):
    """Check that each table of a real run has a card of its own kind, and that its objectives have curves."""
    page = report(folder.with_suffix(".html"), folder)
    tables = json.loads((folder / "eval_info.json").read_text())["val"]["predictions"]
    assert len(page.all(".examples")) == len(tables) and page.all(".example") and not page.all(".plain")
    assert any(name.endswith("/loss") for name in page.section("objectives").charts())
    assert page.all(".state")[0].text in ("finished", "stopped early")
