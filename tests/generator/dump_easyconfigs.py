"""Print easyconfigs as JSON, as EasyBuild parses them before a build. It must run in a separate process."""

import json
import sys

from easybuild.framework.easyconfig.easyconfig import EasyConfig, resolve_template
from easybuild.tools.options import set_up_configuration

set_up_configuration(args=["--ignore-osdeps"], silent=True)
result = []
for path in sys.argv[1:]:
    config = EasyConfig(path)
    with config.disable_templating():
        raw = config.asdict()
    # cuDNN's easyblock would define this one.
    templates = {**config.template_values, "cudnnarch": "x86_64"}
    values = {key: resolve_template(value, templates, False) for key, value in raw.items()}
    for key in ("dependencies", "builddependencies"):
        values[key] = sorted(dependency["full_mod_name"] for dependency in config[key])
    result.append(values)
json.dump(result, sys.stdout, default=str)
