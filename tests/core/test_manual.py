"""The manual against the product. Each engine's tests run the README's launch line."""

import json
import re
import runpy

import pytest
import yaml

from dspark_plugin import cli
from dspark_plugin.scheduler._options import Options
from dspark_plugin.scheduler.confidence._calibration import load_calibration
from dspark_plugin.scheduler.confidence._trace import load_trace
from dspark_plugin.scheduler.cost._profile import load_profile
from tests.manual import PAGES, blocks, commands
from tests.support import ROOT

NAMES = cli.COMMANDS
REFERENCE = ROOT / "docs/reference.md"


def test_every_dspark_command_parses(monkeypatch):
    for name in NAMES:
        monkeypatch.setattr(f"dspark_plugin.cli._{name}.run", lambda args: 0)
    shown = [words[1:] for page in PAGES for words in commands(page, "dspark")]
    assert {words[0] for words in shown} >= set(NAMES) - {"demo", "path"}
    assert [cli.main(words) for words in shown] == [0] * len(shown)


@pytest.mark.parametrize(
    ("page", "name", "more", "printed"),
    [
        ("tuning", "plan", [], "oracle"),
        ("troubleshooting", "doctor", ["--static"], "blocks of 5"),
        ("drafters", "generate", ["--max-new-tokens=24"], "def "),
    ],
)
def test_those_that_need_no_engine_and_no_file_of_yours_run(page, name, more, printed, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    words = next(commands(ROOT / f"docs/{page}.md", "dspark", name))
    assert cli.main([*words[1:], *more]) == 0
    assert printed in capsys.readouterr().out


def test_every_speculative_config_holds_options_that_exist():
    lines = [words for page in PAGES for words in commands(page, "vllm", "serve")]
    configs = [json.loads(words[words.index("--speculative-config") + 1]) for words in lines]
    assert {config["method"] for config in configs} == {"dspark", "copy", "mtp"}
    assert {Options.parse(config.get("speculator_options", {})).policy for config in configs} == {"auto", "fixed"}


def test_the_kubernetes_example_holds_options_that_exist():
    (text,) = blocks(ROOT / "docs/fleet.md", "yaml")
    (container,) = yaml.safe_load(text)["spec"]["template"]["spec"]["containers"]
    *_, flag, config = *container["command"], *container["args"]
    assert flag == "--speculative-config"
    assert Options.parse(json.loads(config)["speculator_options"]).control


def test_the_examples_of_files_load(tmp_path):
    paths = [tmp_path / name for name in ("profile.json", "calibration.json", "trace.jsonl")]
    for path, text in zip(paths, blocks(REFERENCE, "json"), strict=True):
        path.write_text(text)
    assert load_profile(paths[0]).cost.fixed_seconds == 0.006
    assert list(load_calibration(paths[1], 3).scale) == [1.0, 0.9, 0.8]
    assert load_trace(paths[2]).accepted.tolist() == [1]


@pytest.mark.parametrize("name", NAMES[:-1])
def test_the_reference_lists_every_flag(name, capsys):
    with pytest.raises(SystemExit):
        cli.main([name, "--help"])
    flags = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert flags
    assert flags <= set(re.findall(r"--[\w-]+", REFERENCE.read_text()))


def test_every_module_and_script_that_is_named_exists():
    text = "".join(page.read_text() for page in PAGES)
    named = {f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", text)}
    named |= set(re.findall(r"\b(?:scripts|tests|dspark_plugin)/[\w/*]+\.py", text))
    assert len(named) > 10
    assert [name for name in named if not list(ROOT.glob(name))] == []


def test_the_tables_of_modes_are_the_launch_matrix():
    script = runpy.run_path(str(ROOT / "scripts/modes.py"))
    page = script["PAGE"].read_text()
    assert script["page"]() == page, "run scripts/modes.py"
    assert script["table"]("vllm") in page
    assert script["table"]("sglang") in page


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text())]
    assert len(links) > 50
    for page, name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), (page, name)
        assert not anchor or anchor in anchors(target), (page, name, anchor)
