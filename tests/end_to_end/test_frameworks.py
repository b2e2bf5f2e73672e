"""`jit(model)` in the place of the model, in libraries that call its methods. All weights are random."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracefuse
from tracefuse.transforms import int8_weights, lora

transformers = pytest.importorskip("transformers")
models = pytest.importorskip("tests.support.models")
pytestmark = pytest.mark.filterwarnings("error::tracefuse.TracefuseWarning")


def generate(model, device="cpu", **options):
    prompt = torch.arange(3, 13, device=device).view(2, 5)
    options |= {"do_sample": False, "min_new_tokens": 6, "max_new_tokens": 6, "pad_token_id": 0}
    result = model.generate(input_ids=prompt, output_logits=True, return_dict_in_generate=True, **options)
    return result.sequences, result.logits


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def assert_compiled(compiled, executor):
    report = tracefuse.explain(compiled)
    assert report.graphs and bool(report.kernels) == executor.fuses


def test_generate(executor):
    model = models.build("llama").eval().to(executor.device)
    compiled = executor.jit(model)
    assert_close(generate(compiled, executor.device), generate(model, executor.device))
    assert_compiled(compiled, executor)
    compilations = tracefuse.cache_misses(compiled)
    generate(compiled, executor.device)
    assert tracefuse.cache_misses(compiled) == compilations <= 4


def lightly(model, **options):
    """Without kernels, where only the way to the compiled code is in question."""
    return tracefuse.jit(model, executors=["torch"], on_error="raise", **options)


def test_generate_with_an_encoder_and_beams():
    model = models.build("t5").eval()
    compiled, options = lightly(model, fullgraph=True), {"num_beams": 2, "decoder_start_token_id": 0}
    assert_close(generate(compiled, **options), generate(model, **options))
    assert {"T5Stack", type(model).__name__} == {trace.name for trace in tracefuse.last_traces(compiled)}


def test_generate_with_transforms():
    model = models.build("llama").eval()
    compiled = lightly(model, transforms=[int8_weights(), lora()])
    assert_close(generate(compiled), generate(compiled.__wrapped__))
    assert all(name in str(tracefuse.last_traces(compiled)[0]) for name in ("lora_A", "int8_weight"))


def test_peft_and_saving(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(models.build("llama"), config).eval()
    compiled = lightly(model, fullgraph=True)
    adapted = generate(compiled)
    assert_close(adapted, generate(model))
    assert "lora_A" in str(tracefuse.last_traces(compiled)[0])
    with compiled.disable_adapter():
        assert_close(generate(compiled), generate(model))
    assert "lora_A" not in str(tracefuse.last_traces(compiled)[0])
    compiled.save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists() and not tracefuse.last_traces(
        compiled.save_pretrained
    )
    assert_close(generate(compiled.merge_and_unload()), adapted)


def test_sentence_transformer(cpu, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    models.build("bert").bert.save_pretrained(tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device="cpu")
    compiled, texts = cpu.jit(model, fullgraph=False), ["a b c", "b", "c c a b"]
    assert_close(compiled.encode(texts), model.encode(texts))
    assert_compiled(compiled, cpu)


def test_an_autoencoder():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2).eval()
    compiled, x = lightly(model), torch.randn(2, 3, 8, 8)
    code = compiled.encode(x).latent_dist.mode()
    assert_close(code, model.encode(x).latent_dist.mode())
    assert (report := tracefuse.explain(compiled)).graphs == 1 and report.cause is None
    assert_close(compiled.decode(code).sample, model.decode(code).sample)
    assert (report := tracefuse.explain(compiled)).name == "AutoencoderKL.decode" and report.cause is None


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
def test_lightning(executor, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self, width=8):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(4, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, 1))

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := F.mse_loss(self.net(batch[0]), batch[1]))
            return loss

        @torch.no_grad()
        def validation_step(self, batch):
            self.log("error", F.l1_loss(self.forward(batch[0]), batch[1]))

        def predict_step(self, batch):
            return self(batch[0]).tanh()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    data = torch.utils.data.DataLoader([(torch.randn(4), torch.randn(1)) for _ in range(24)], batch_size=4)

    def train(module, folder):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator=executor.device, devices=1, max_epochs=2, default_root_dir=folder, **quiet
        )
        trainer.fit(module, data, data)
        saved = Task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
        return (
            saved.state_dict(),
            trainer.validate(module, data, verbose=False),
            trainer.predict(module, data),
        )

    eager = Task()
    compiled = executor.jit(copy.deepcopy(eager))
    assert_close(train(compiled, tmp_path / "compiled"), train(eager, tmp_path / "eager"))
    for step in (compiled, compiled.training_step, compiled.validation_step, compiled.predict_step):
        assert_compiled(step, executor)
    assert tracefuse.last_backward_traces(compiled.training_step)


def test_one_random_number_is_named_as_the_cause():
    x_transformers = pytest.importorskip("x_transformers")
    layers = x_transformers.Decoder(dim=8, depth=1, heads=1)
    options = {"num_tokens": 16, "max_seq_len": 4, "recycling": True, "train_max_recycle_steps": 1}
    compiled = lightly(x_transformers.TransformerWrapper(attn_layers=layers, **options))
    compiled(torch.randint(16, (2, 4)))
    report = tracefuse.explain(compiled)
    assert "randrange(" in report.cause.line.text and "Draw the number outside" in report.advice
