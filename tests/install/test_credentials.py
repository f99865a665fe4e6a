"""Redaction removes credentials, and nothing else."""

import pytest
from easybuild.easyblocks.generic._ebtorch.install import credentials

from support import run

TOKEN = "ab-0123456789abcdef"


@pytest.mark.parametrize(
    ("url", "before", "after"),
    [
        ("git+https://lightning@host/a", "name = 'lightning'\n'lightning @ {}'", None),
        ("https://me:lightning@host/simple", "pip_requirements = ['lightning']\n'{}'", None),
        ("https://pytorch-lightning@host/a", "'pytorch-lightning @ {}'", None),
        ("https://user2024@host/a", "image_dirs = ['/home/user2024']\n'{}'", None),
        ("https://me:lightning@host/a", "local_word = 'lightning'\n'{}'", "local_word = '****'\n'{}'"),
        ("https://me:short@host/a", "local_login = 'me:short'\n'{}'", "local_login = 'me:****'\n'{}'"),
        ("https://me:gehäim-123@host/a", "pip_env = 'gehäim-123'\n'{}'", "pip_env = '****'\n'{}'"),
        (f"HTTPS://{TOKEN}@host/a", f"KEY={TOKEN}\n'{{}}'", "KEY=****\n'{}'"),
        (f"https://me:pw@host/t/{TOKEN}/simple", f"KEY={TOKEN}\n'{{}}'", "KEY=****\n'{}'"),
    ],
)
def test_outside_a_url_only_unambiguous_secrets_are_redacted(tmp_path, url, before, after):
    path, redacted = tmp_path / "kept.eb", credentials.redact_credentials(url)
    path.write_text(before.format(url), encoding="utf-8")
    credentials.redact_files([path], repr([url]))
    assert "//****@" in redacted and TOKEN not in redacted
    assert path.read_text(encoding="utf-8") == (after or before).format(redacted)


@pytest.mark.slow
def test_a_failed_install_leaves_no_password(site, tmp_path):
    (tmp_path / "tmp").mkdir()
    values = {"pip_requirements": ["absent"], "pip_index_url": "http://ada:horse-123@127.0.0.1:1/simple"}
    easyconfig = site.write_easyconfig(**values, copy_image=False, pip_env={"PIP_RETRIES": "0"})
    env = {"EASYBUILD_TMPDIR": str(tmp_path / "tmp"), "PIP_EXTRA_INDEX_URL": "http://ada:horse-456@127.0.0.1:1/simple"}
    message = site.eb_expecting_failure(easyconfig, "--debug", env=env)
    assert "No matching distribution" in message and "horse-" not in message
    assert len(list(site.path.glob("logs/*.log"))) == 2
    assert run(["grep", "-rlF", "horse-", tmp_path]).stdout == f"{easyconfig}\n"
