import pytest

WHEELS = "image_uri: docker://a, wheels: torch"
GPUS = "cuda_compute_capabilities:"


@pytest.mark.parametrize(
    ("entry", "status", "note"),
    [
        (f"pytorch: 2.1.2, accelerator: cpu, python: 3.12, {WHEELS}", "error", "needs Python 3.8 to 3.11, not 3.12"),
        (f"pytorch: 2.9.1, accelerator: cpu, python: 3.9, {WHEELS}", "error", "needs Python 3.10 to 3.14"),
        (f"pytorch: 2.2.0, accelerator: cpu, python: 3.12, {WHEELS}", "unverified", "experimental"),
        (f"pytorch: 2.2.0, accelerator: rocm/6.0, {WHEELS}", "error", "rocm5.6, rocm5.7, not for rocm6.0"),
        (f"pytorch: 2.14.1, accelerator: rocm/7.14, {WHEELS}", "unverified", "not known whether"),
        (f"pytorch: 3.0.0, accelerator: cpu, python: 3.16, {WHEELS}", "unverified", "not known"),
        ("pytorch: 2.2.1, accelerator: rocm/6.3, image_uri: docker://a, gfx_targets: gfx90a", "ok", ""),
        ("pytorch: 2.0.1, accelerator: rocm/5.6, image_uri: docker://a, gfx_targets: gfx942", "error", "not gfx942"),
        (
            "pytorch: 2.6.0, accelerator: rocm/6.4.0, image_uri: docker://a, gfx_targets: gfx1200",
            "error",
            "not gfx1200",
        ),
        ("pytorch: 2.6.0, accelerator: rocm/6.4.1, image_uri: docker://a, gfx_targets: gfx1200", "ok", ""),
        ("pytorch: 2.12.0, accelerator: rocm/7.14, image_uri: docker://a, gfx_targets: gfx90a", "ok", ""),
        ("pytorch: 2.15.0, accelerator: cpu, image_uri: docker://a, wheels: [torch, torchvision]", "ok", ""),
        (f"pytorch: 2.15.0, accelerator: cpu, python: 3.10, {WHEELS}", "error", "needs Python 3.11 to 3.15"),
        (f"pytorch: 2.9.1, accelerator: cuda/12.8, {WHEELS}, {GPUS} 6.0", "error", "6.0; its build for CUDA 12.6 has"),
        (f"pytorch: 2.10.0, accelerator: cuda/12.8, {WHEELS}, {GPUS} [7.0, 8.9, 9.0a]", "ok", ""),
        (f"pytorch: 2.11.0, accelerator: cuda/12.8, {WHEELS}, {GPUS} 7.0", "error", "no kernels"),
        (f"pytorch: 2.15.0, accelerator: cuda/13.2, {WHEELS}, {GPUS} 7.0", "error", "PyTorch 2.14 for CUDA 12.6 has"),
        (f"pytorch: 2.13.0, accelerator: cuda/12.6, {WHEELS}, {GPUS} 10.0", "error", "for CUDA 13.0 or 13.2 has"),
        (f"pytorch: 2.13.0, accelerator: cuda/13.0, {WHEELS}, {GPUS} 11.0", "ok", ""),
        (f"pytorch: 2.13.0, accelerator: cuda/13.0, {WHEELS}, {GPUS} 11.0, arch: x86_64", "error", "no official build"),
        (f"pytorch: 2.5.1, accelerator: cuda/12.4, {WHEELS}, {GPUS} 6.0", "unverified", "has kernels for 6.0"),
        (
            f"pytorch: 2.9.1, accelerator: cuda/12.8, image_uri: docker://pytorch/pytorch:a, {GPUS} 6.0",
            "error",
            "no kernels",
        ),
        (f"pytorch: 2.9.1, accelerator: cuda/12.8, image_uri: docker://a, {GPUS} 6.0", "ok", ""),
        (
            f"pytorch: 2.9.1, accelerator: cuda/12.8.0, toolchain: foss/2025b, wheels: torch, {GPUS} 6.0",
            "error",
            "no kernels",
        ),
        (
            "pytorch: 2.12.0, accelerator: rocm/99.0, image_uri: docker://a, gfx_targets: gfx90a",
            "unverified",
            "not known",
        ),
        (
            "pytorch: 2.9.1, accelerator: cuda/13.0, image_uri: docker://a, cuda_compute_capabilities: 7.0",
            "error",
            "7.5 to",
        ),
        (
            "pytorch: 2.9.1, accelerator: cuda/12.8, image_uri: docker://a, cuda_compute_capabilities: [9.0a, 10.0]",
            "ok",
            "",
        ),
        ("pytorch: 2.9.1, accelerator: cpu, sources: a.sif", "unverified", "no checksum"),
        ("pytorch: 1.13.1, toolchain: foss/2022b, accelerator: cuda/12.0.0", "error", "released for CUDA 11.6, 11.7"),
        ("pytorch: 1.13.1, toolchain: foss/2022b, accelerator: cuda/11.7.0", "error", "'allow: {gcc: YOUR REASON}'"),
        (
            "pytorch: 1.13.1, toolchain: foss/2022b, accelerator: cuda/11.7.0, allow: {gcc: ok}",
            "allowed",
            "allowed: ok",
        ),
        ("pytorch: 1.13.1, toolchain: foss/2023b, accelerator: cpu", "error", "needs Python 3.7 to 3.10, not 3.11.5"),
        ("pytorch: 2.1.2, toolchain: foss/2023a, accelerator: cpu, python: 3.10", "error", "has no Python 3.10"),
        ("pytorch: 2.1.2, toolchain: foss/2023a, accelerator: ROCm", "error", "Use a container"),
    ],
)
def test_status_of_an_explicitly_requested_cell(maintainer, entry, status, note):
    inherited = "shipped-rules" if "toolchain" in entry else "[]"
    (cell,) = maintainer.list_cells(f"extends: {inherited}\nbuilds: [{{{entry}}}]").values()
    assert cell["status"] == status, cell["notes"]
    assert note in " ".join(cell["notes"])


def test_impossible_combination_is_dropped_unless_named(maintainer):
    text = f"extends: []\nbuilds: [{{pytorch: [2.1.2, 2.4.1], accelerator: cpu, python: 3.12, {WHEELS}}}]"
    reason = "PyTorch-2.1.2-cpu-python-3.12: PyTorch 2.1.2 needs Python 3.8 to 3.11"
    assert f"error: ebtorch.yaml:3: {reason}" in maintainer.generate_expecting_failure(
        text, "PyTorch/2.1.2-cpu-python-3.12"
    )
    assert f"dropped: ebtorch.yaml:3: {reason}" in maintainer.generate(text, "*-cpu-*").err
    assert list(maintainer.read_files(maintainer.output)) == ["PyTorch-2.4.1-cpu-python-3.12.eb"]


def test_allowing_needs_a_reason(maintainer):
    text = "builds: [{pytorch: 2.1.2, accelerator: cpu, image_uri: docker://a, allow: {python: ' '}}]"
    assert "'python' takes a reason" in maintainer.generate_expecting_failure(text)


@pytest.mark.parametrize(
    ("settings", "status"),
    [
        ("image_uri: 'docker://python:3.12-bookworm'", "error"),
        ("image_uri: {x86_64: 'docker://mirror.example.org/hub/library/python:3.12'}", "error"),
        ("image_uri: 'docker://python:3.12-bookworm', allow: {driver: we bind it}", "allowed"),
        ("image_uri: 'docker://python:3.12-bookworm', host_libraries: [libze_loader, libze_intel_gpu]", "unverified"),
        ("image_uri: 'docker://example.org/our/python:1'", "unverified"),
    ],
)
def test_intels_wheels_need_its_driver(maintainer, settings, status):
    (cell,) = maintainer.list_cells(
        f"builds: [{{pytorch: 2.10.0, accelerator: xpu, wheels: torch, {settings}}}]"
    ).values()
    assert cell["status"] == status and "Level Zero driver" in cell["notes"][0]
