"""Installing a large SIF with a checksum."""

import json
import shutil

from support import OFFLINE, images, run
from support.sites import Site

from . import make_timer, print_comparison

# An EasyBuild hook that reports the bytes read and written by the eb process, and its peak memory.
HOOKS = """
import json, re
from pathlib import Path

def end_hook():
    text = Path("/proc/thread-self/io").read_text() + Path("/proc/self/status").read_text()
    Path({path!r}).write_text(json.dumps(dict(re.findall(r"(rchar|wchar|VmHWM):\\s*(\\d+)", text))))
"""


def benchmark_install(directory):
    large_sif = directory / "large.sif"
    shutil.copyfile(images.REAL, large_sif)
    padding = 5 * 10**9 - large_sif.stat().st_size
    run(["bash", "-c", f"openssl enc -aes-128-ctr -pbkdf2 -k seed </dev/zero | head -c {padding} >{directory}/padding"])
    run(["apptainer", "sif", "add", "--datatype", "7", large_sif, directory / "padding"])
    (directory / "padding").unlink()
    usage = {}

    def make_install_timer(name, image, **parameters):
        site, report = Site(directory / name), directory / name / "usage.json"
        (site.path / "hooks.py").write_text(HOOKS.format(path=str(report)))
        checksum = run(["sha256sum", image]).stdout.split()[0]
        easyconfig = site.write_easyconfig(None, **{"sources": [image.name], "checksums": [checksum], **parameters})
        options = ["--sourcepath", image.parent, "--hooks", site.path / "hooks.py"]
        # MakeCp would try to download config.guess.
        command = site.build_command(easyconfig, *options, prefix=OFFLINE)

        def measure_seconds():
            # Flush dirty pages, so that one measurement does not include the writes of the previous one.
            run(["sync"])
            seconds = make_timer(command, env=site.env)()
            usage[name] = {key: int(value) for key, value in json.loads(report.read_text()).items()}
            for path in "software", "modules":
                shutil.rmtree(site.path / path)
            return seconds

        return measure_seconds

    makecp_parameters = {
        "easyblock": "MakeCp",
        "accelerator": None,
        "skipsteps": ["build"],
        "files_to_copy": [large_sif.name],
    }
    makecp_parameters["sanity_check_paths"] = {"files": [large_sif.name], "dirs": []}
    makecp_parameters["sources"] = [{"filename": large_sif.name, "extract_cmd": "cp %s ."}]
    variants = {
        "`MakeCp`": make_install_timer("makecp", large_sif, **makecp_parameters),
        "ebtorch": make_install_timer("large", large_sif),
    }
    print_comparison("Installing a 5 GB SIF", variants, rounds=3, warm_up=False)
    make_install_timer("small", images.REAL)()
    read_ratio, write_ratio = (usage["large"][key] / large_sif.stat().st_size for key in ("rchar", "wchar"))
    small_peak, large_peak = usage["small"]["VmHWM"], usage["large"]["VmHWM"]
    print(f"| | ebtorch reads, and writes | | | {read_ratio:.2f}, and {write_ratio:.2f} of the file |")
    print(f"| | peak memory against 0.5 GB | {large_peak / 1024:.0f} MB | | {large_peak / small_peak:.2f} |")
