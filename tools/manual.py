"""Hooks for MkDocs, so that the same pages work in the repository and as a site."""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

# These are in the repository's root directory, but beside the pages from docs/ on the site.
ROOT_PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md")


def _list_nav_pages(nav: Any) -> list[str]:
    """Return the file names in `nav`, which is MkDocs' nested structure of lists, dicts and strings."""
    if isinstance(nav, str):
        return [nav]
    children = nav.values() if isinstance(nav, dict) else nav
    return [page for child in children for page in _list_nav_pages(child)]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the root pages to the site, and list every page that `nav` lacks under "More"."""
    for name in ROOT_PAGES:
        files.append(File.generated(config, name, abs_src_path=str(Path(config.docs_dir).with_name(name))))
    nav_pages = _list_nav_pages(config.nav)
    if unlisted_pages := [page.src_uri for page in files.documentation_pages() if page.src_uri not in nav_pages]:
        config.nav = [*(config.nav or []), {"More": unlisted_pages}]
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Remove the directory prefix from links. A link that is broken in the repository is made to fail the build."""
    is_root_page = page.file.src_uri in ROOT_PAGES

    def rewrite_link(link: re.Match[str]) -> str:
        prefix, name = link[1] or "", link[2]
        expected_prefix = ""
        if is_root_page != (name in ROOT_PAGES):
            expected_prefix = "docs/" if is_root_page else "../"
        return f"]({name}" if prefix == expected_prefix else f"](wrong-directory/{prefix}{name}"

    return re.sub(r"\]\((docs/|\.\./)?([\w-]+\.md)", rewrite_link, markdown)
