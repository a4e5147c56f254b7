"""/metrics as Prometheus reads it, and what the files in deploy/ ask of it."""

import json
import re
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

DEPLOY = Path(__file__).parents[2] / "deploy"


class Page:
    def __init__(self, text):
        self.text = text
        self.samples = [
            s for family in text_string_to_metric_families(text) for s in family.samples
        ]
        self.names = {sample.name for sample in self.samples}
        series = {(sample.name, frozenset(sample.labels.items())) for sample in self.samples}
        assert len(series) == len(self.samples), "A series is there twice"

    def having(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def total(self, name, **labels):
        return sum(sample.value for sample in self.having(name, **labels))


def scrape(server, **query):
    return Page(server.admin.get("/metrics", params=query).raise_for_status().text)


def queries():
    board = json.loads((DEPLOY / "grafana.json").read_text())
    groups = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"]
    return [
        *(target["expr"] for panel in board["panels"] for target in panel["targets"]),
        *(each["query"] for each in board["templating"]["list"] if each["type"] == "query"),
        *(rule["expr"] for group in groups for rule in group["rules"]),
    ]


def unknown_to(page):
    """The metrics and labels that a panel or an alert names and the page lacks."""
    unknown = set()
    for query in queries():
        names = set(re.findall(r"\b(?:stoker_|vllm:)\w+", query))
        assert names or query.startswith("up{"), query
        labels = {label for s in page.samples if s.name in names for label in s.labels}
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        unknown |= (names - page.names) | (set(grouped) - labels)
    return unknown
