import re
import shlex
import tomllib

import pytest

from parity_cli.terms.loading import parse_policy
from tests.command import ROOT

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = re.findall(
    r"^parity (\S+ .*?)(?:  # exit (\d))?$", "".join(re.findall(r"```sh.*?```", README, re.S)), re.M
)


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.mark.parametrize(("arguments", "code"), EXAMPLES)
def test_each_example_of_the_readme_ends_as_it_says(parity, arguments, code):
    assert parity(*shlex.split(arguments)).code == int(code or 0)


def test_the_readme_shows_real_output(parity):
    shown = README.partition("```text\n")[2].partition("```")[0]
    assert "FAIL" in shown
    assert parity(*shlex.split(EXAMPLES[0][0])).out.split()[-len(shown.split()) :] == shown.split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_policies_load(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists()
    for policy in re.findall(r"```toml\n(.*?)```", text, re.S):
        document = tomllib.loads(policy)
        if page.name != "conversion.md":  # its TOML is a map, which tests/maps applies
            parse_policy(document.get("tool", {}).get("parity", document), page.name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_find_their_heading(page):
    for target, section in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.M)
        assert section in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in README] == []
