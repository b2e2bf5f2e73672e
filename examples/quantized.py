"""A model with torchao's int4 weights. Each product dequantises its weights as it reads them.

Needs `pip install torchao`.
"""

import torch
from torch import nn
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

import tracefuse

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))
quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
compiled = tracefuse.jit(model, fullgraph=True)

x = torch.randn(1, 512)
with torch.no_grad():
    torch.testing.assert_close(compiled(x), model(x))

report = tracefuse.explain(compiled)
assert len(report.kernels) == 2  # one for each layer, and none that stores a weight
print(report)
