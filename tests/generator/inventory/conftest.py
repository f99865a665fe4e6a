from support.upkeep import indexes, own_site, port, pretend_install  # noqa: F401
