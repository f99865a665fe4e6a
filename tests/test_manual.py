"""The manual builds as a site, a broken link fails that build, and the command reference is current."""

import runpy
import shutil
import sys

import pytest

from support import REPO, run


@pytest.fixture
def manual_directory(tmp_path):
    """A copy of the files that MkDocs reads."""
    shutil.copytree(REPO / "docs", tmp_path / "docs")
    (tmp_path / "tools").mkdir()
    for path in [*REPO.glob("*.md"), REPO / "mkdocs.yml", REPO / "tools/manual.py"]:
        shutil.copy(path, tmp_path / path.relative_to(REPO))
    return tmp_path


def build_site(manual_directory, **options):
    return run([sys.executable, "-m", "mkdocs", "build"], cwd=manual_directory, **options)


def test_links_resolve_and_a_new_page_needs_no_nav_entry(manual_directory):
    new_page = "# A new page\n\n[Home](../README.md), and [its top](#a-new-page).\n"
    (manual_directory / "docs/new.md").write_text(new_page)
    build_site(manual_directory)
    home_page = (manual_directory / ".work/manual/index.html").read_text()
    assert 'href="user-guide/"' in home_page and 'href="new/">A new page' in home_page


def test_broken_links_and_anchors_are_reported(manual_directory):
    broken_links = {
        "README.md": ["docs/no-page.md", "docs/slurm.md#no-anchor", "gpu.md"],
        "docs/gpu.md": ["#no-own-anchor", "../README.md#no-home-anchor", "SECURITY.md"],
    }
    for name, links in broken_links.items():
        with (manual_directory / name).open("a") as page:
            page.writelines(f"\n[broken]({link})\n" for link in links)
    result = build_site(manual_directory, check=False)
    warnings = [line for line in result.output.splitlines() if line.startswith("WARNING")]
    assert result.returncode == 1 and len(warnings) == 6, result.output
    missing_targets = ["no-page.md", "no-anchor", "no-own-anchor", "no-home-anchor"]
    for expected in [*missing_targets, "wrong-directory/gpu.md", "wrong-directory/SECURITY.md"]:
        assert any(expected in line for line in warnings), result.output


def test_command_reference_is_current():
    render_page = runpy.run_path(str(REPO / "tools/command_reference.py"))["render_page"]
    assert (REPO / "docs/commands.md").read_text() == render_page(), "Run: python tools/command_reference.py"
