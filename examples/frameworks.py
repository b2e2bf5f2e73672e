"""`jit(model)` takes the model's place where a library calls its methods: `generate`, and Lightning's steps.

pip install transformers lightning && python examples/frameworks.py
"""

import copy

import lightning
import torch
import transformers
from torch import nn

import tracefuse


def generate():
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=4
    )
    model = transformers.LlamaForCausalLM(config).eval()
    fast, prompt = tracefuse.jit(model), torch.randint(3, 256, (1, 6))
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(fast.generate(prompt, **options), model.generate(prompt, **options))
    return tracefuse.explain(fast)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 1))

    def training_step(self, batch):
        x, y = batch
        loss = (self.net(x) - y).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def fit():
    data = torch.utils.data.DataLoader(
        [(x, x.sum(0, keepdim=True)) for x in torch.randn(64, 8)], batch_size=16
    )
    eager = Regression()
    fast = tracefuse.jit(copy.deepcopy(eager))
    for module in (eager, fast):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet).fit(module, data)
    torch.testing.assert_close(fast.state_dict(), eager.state_dict())
    return tracefuse.explain(fast)


if __name__ == "__main__":
    torch.manual_seed(0)
    for report in (generate(), fit()):
        assert report.kernels
        print(f"{report.name} matches eager, with {len(report.kernels)} kernels in {report.graphs} graph(s)")
