from support.upkeep import fake_install, indexes, isolated_site, port  # noqa: F401
