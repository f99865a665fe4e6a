"""The work that acceptance.py runs on each device. Usage: acceptance_steps.py train|compile"""

import sys

import torch


def run_training_step(device: str) -> None:
    """One step must give the right gradient, and lower the loss."""
    x = torch.linspace(-1, 1, 64, device=device).unsqueeze(1)
    model = torch.nn.Linear(1, 1, bias=False).to(device)
    torch.nn.init.zeros_(model.weight)
    loss = torch.nn.functional.mse_loss(model(x), 3 * x)
    loss.backward()
    # A GPU may multiply with fewer bits.
    torch.testing.assert_close(model.weight.grad.cpu()[0, 0], -6 * x.cpu().square().mean(), rtol=1e-2, atol=0)
    # Not torch.optim, whose import alone takes seconds.
    with torch.no_grad():
        model.weight -= 0.5 * model.weight.grad
    if not torch.nn.functional.mse_loss(model(x), 3 * x) < loss:
        sys.exit(f"the loss did not fall on {device}")


def compile_function(device: str) -> None:
    def scaled_sine(x: torch.Tensor) -> torch.Tensor:
        return x.sin() * 2 + 1

    x = torch.linspace(-1, 1, 64, device=device)
    torch.testing.assert_close(torch.compile(scaled_sine, fullgraph=True)(x), scaled_sine(x))


def main() -> None:
    steps = {"train": run_training_step, "compile": compile_function}
    if len(sys.argv) != 2 or sys.argv[1] not in steps:
        sys.exit(__doc__)
    builds = {"cuda": "cuda", "hip": "rocm", "xpu": "xpu"}
    build = next((name for attribute, name in builds.items() if getattr(torch.version, attribute, None)), "cpu")
    print(f"torch {torch.__version__}, built for {build}")
    devices = ["cpu"]
    if build != "cpu":
        kind = "xpu" if build == "xpu" else "cuda"
        if not getattr(torch, kind).is_available():
            sys.exit("torch sees no GPU")
        devices = [f"{kind}:{index}" for index in range(getattr(torch, kind).device_count())]
    for device in devices:
        steps[sys.argv[1]](device)
        print(f"passed on {device}")
    print("all passed")


if __name__ == "__main__":
    main()
