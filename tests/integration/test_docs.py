"""Runs the code of every documentation page and example, and checks the links and the API reference."""

import re
import runpy
from pathlib import Path

import pytest

import regdsl as rd
import regdsl_grammar
from regdsl.language.registry import get_function_names

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def _isolate_directory_and_registry(tmp_path, monkeypatch, own_vocabulary):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_code_runs(page):
    namespace = {"__name__": "__main__"}
    for code in extract_code_blocks(page, "python"):
        exec(compile(code, page.name, "exec"), namespace)
    for text in extract_code_blocks(page, "reg"):
        regdsl_grammar.parse(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_exist(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#\s]+)(?:#[^)]*)?\)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_api_reference_lists_every_public_name():
    script = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))
    expected = set(dir(rd)) - get_function_names() - {"vocabulary"}
    for text in script["generate_page"](), script["PAGE_PATH"].read_text(encoding="utf-8"):
        documented = set(re.findall(r"^### `rd\.(\w+)`$", text, re.MULTILINE))
        assert documented == expected, "update CHAPTERS, and run: python scripts/api_reference.py"


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda example: example.name)
def test_example_runs_and_prints(example, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out
