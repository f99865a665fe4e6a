"""Fit a small network to a sine curve, and print the loss as it falls."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
print(f"torch {torch.__version__} on {device}")
torch.manual_seed(0)
x = torch.linspace(-3, 3, 256, device=device).unsqueeze(1)
model = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for step in range(301):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(x), x.sin())
    loss.backward()
    optimizer.step()
    if step % 50 == 0:
        print(f"step {step:3}  loss {loss.item():.5f}")
