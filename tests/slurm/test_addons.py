"""Transformers and Lightning, as separate modules from one matrix, on two nodes."""

import pytest

from support import WORK, images, run
from support.sites import ENVIRONMENT_MODULES, Site

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800), pytest.mark.xdist_group("slurm")]
MATRIX = f"""
format: 1
builds:
  - {{pytorch: 2.13.0, accelerator: cpu, sources: {images.REAL.name}, image_dirs: [{WORK}], copy_image: false}}
addons:
  - {{name: Transformers, version: 5.27.1, when: {{accelerator: cpu}}, pip_requirements: [transformers==5.27.1]}}
  - {{name: Lightning, version: 2.6.6, when: {{accelerator: cpu}}, pip_requirements: [lightning==2.6.6]}}
"""
FINE_TUNE = """
import os, lightning, torch, transformers

class Tuning(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.losses = transformers.BertForSequenceClassification.from_pretrained("tiny").train(), []

    def training_step(self, tokens, _):
        loss = self.model(input_ids=tokens, labels=tokens[:, 0] % 2).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)

tuning, tokens = Tuning(), torch.arange(1, 17).unsqueeze(1).repeat(1, 4)
options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer = lightning.Trainer(accelerator="cpu", num_nodes=2, devices=1, strategy="ddp", max_epochs=60, **options)
trainer.fit(tuning, torch.utils.data.DataLoader(tokens, batch_size=8))
weights = sum(weight.sum().item() for weight in tuning.parameters())
os.write(1, f"{os.uname()[1]} {weights} {tuning.losses[-1] < tuning.losses[0] / 2}\\n".encode())
"""
SAVE_TINY_MODEL = """
import transformers
sizes = dict(vocab_size=32, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)).save_pretrained("tiny")
"""


def test_two_addons_fine_tune_a_model_under_both_module_tools(site, create_cluster_user, tmp_path):
    (site.path / "ebtorch.yaml").write_text(MATRIX)
    run(["ebtorch", "generate"], cwd=site.path, env=site.env)
    addons = sorted(site.path.glob("easyconfigs/[LT]*.eb"))
    site.eb(*addons, "--robot=easyconfigs")
    user = create_cluster_user(site)
    (user.home / "tiny.py").write_text(SAVE_TINY_MODEL)
    (user.home / "tune.py").write_text(FINE_TUNE)
    user.sh("module load Transformers; python tiny.py", load=False)

    def fine_tune():
        script = "module load Transformers Lightning; srun -N2 --ntasks-per-node=1 python tune.py"
        (n1, first_weights, loss_decreased), (n2, second_weights, _) = sorted(
            map(str.split, user.get_output_lines(script, load=False))
        )
        assert (n1, n2, loss_decreased, first_weights) == ("n1", "n2", "True", second_weights)

    fine_tune()
    for path in list(site.path.glob("modules/*/*/*.lua")):
        path.unlink()
    user.site = Site(site.path, init=ENVIRONMENT_MODULES)
    tcl_options = ["--modules-tool=EnvironmentModules", "--module-syntax=Tcl", "--module-only", "--skip-sanity-check"]
    user.site.eb(*addons, "--robot=easyconfigs", *tcl_options)
    fine_tune()
