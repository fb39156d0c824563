"""Tiny runs in the real Trainer, accelerate and Lightning, which report all that a resume must bring back."""

from dataclasses import dataclass
from pathlib import Path

import accelerate
import lightning
import peft
import torch
import transformers

RATE = 0.01
SIZES = dict(vocab_size=32, hidden_size=8, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
OWN_SIZES = {
    "llama": dict(num_key_value_heads=1, tie_word_embeddings=False),
    "qwen2": dict(num_key_value_heads=1, tie_word_embeddings=True),
    "qwen3": dict(num_key_value_heads=1, head_dim=4),
    "gpt2": dict(n_positions=8, bos_token_id=0, eos_token_id=0),
    "gpt_neox": dict(),
    "opt": dict(ffn_dim=16, word_embed_proj_dim=8, max_position_embeddings=8),
    "mixtral": dict(num_key_value_heads=1, num_local_experts=2),
}


@dataclass
class Ending:
    """Where a run ended."""

    first_step: int  # the number of the first step that it took, from 1
    rates: list[float]  # of each step that it took
    weights: dict[str, torch.Tensor]
    moments: dict[str, torch.Tensor]

    def continues(self, whole):
        """Whether it ended just as the run that was never stopped."""
        pairs = [(self.weights, whole.weights), (self.moments, whole.moments)]
        alike = all(a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a) for a, b in pairs)
        return alike and self.first_step > 1 and self.rates == whole.rates[self.first_step - 1 :]


def ending(model, optimizer, last_step, rates):
    named = dict(model.named_parameters())
    states = {name: optimizer.state[parameter] for name, parameter in named.items() if parameter in optimizer.state}
    moments = {f"{name}.{field}": value for name, state in states.items() for field, value in state.items()}
    moments = {name: value for name, value in moments.items() if torch.is_tensor(value)}
    return Ending(last_step - len(rates) + 1, rates, {name: p.detach() for name, p in named.items()}, moments)


def new_model(model_type="llama", lora=False, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | OWN_SIZES[model_type] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear")) if lora else model


def rows(count, seed):
    tokens = torch.randint(32, (count, 6), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row} for row in tokens]


def with_trainer(out, resume=None, model=None, **settings):
    rates = []

    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            rates.append(optimizer.param_groups[0]["lr"])

    usual = dict(max_steps=10, save_steps=2, logging_steps=1, learning_rate=RATE, per_device_train_batch_size=2)
    quiet = dict(use_cpu=True, disable_tqdm=True, report_to=[], weight_decay=0.01)
    arguments = transformers.TrainingArguments(str(out), **usual | quiet | settings)
    trainer = transformers.Trainer(
        model or new_model(), arguments, train_dataset=rows(32, 1), eval_dataset=rows(4, 2), callbacks=[Watcher()]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume if resume in (None, True) else str(resume))
    return ending(trainer.model, trainer.optimizer, trainer.state.global_step, rates)


def new_net(width=6):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.LayerNorm(width), torch.nn.Linear(width, 1))


def loss_at(net, step):
    inputs = torch.randn(8, 4, generator=torch.Generator().manual_seed(step))
    return (net(inputs) - inputs.sum(1, keepdim=True)).square().mean()


def adam(net, rate):
    """With the two groups of the usual recipe, which does not decay vectors."""
    matrices, vectors = ([p for p in net.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], lr=rate)


def cosine(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)


def with_accelerate(out, resume=None, schedule=cosine, rate=RATE, width=6):
    """It saves `step_N`, and takes the step from the name, as accelerate's examples do."""
    accelerator, net = accelerate.Accelerator(cpu=True), new_net(width)
    optimizer = adam(net, rate)
    net, optimizer, scheduler = accelerator.prepare(net, optimizer, schedule(optimizer))
    done, rates = 0, []
    if resume:
        accelerator.load_state(str(resume))
        done = int(Path(resume).name.removeprefix("step_"))
    for step in range(done + 1, 11):
        accelerator.backward(loss_at(net, step))
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        if step % 2 == 0 and not resume:
            accelerator.save_state(f"{out}/step_{step}")
    return ending(net, optimizer, 10, rates)


class Module(lightning.LightningModule):
    def __init__(self, learning_rate, width):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.rates = new_net(width), []

    def training_step(self, batch, index):
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        loss = loss_at(self.net, self.global_step)
        self.log("val_loss", abs(self.global_step - 3.0))  # best in the save of step 4
        return loss

    def configure_optimizers(self):
        optimizer = adam(self.net, self.hparams.learning_rate)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cosine(optimizer), "interval": "step"}}


def with_lightning(out, resume=None, width=6, **saving):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(out, monitor="val_loss", save_top_k=-1, **saving)
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, accelerator="cpu")
    trainer, module = lightning.Trainer(max_epochs=5, callbacks=[saver], **quiet), Module(RATE, width)
    trainer.fit(module, torch.utils.data.DataLoader(range(2)), ckpt_path=resume)
    return ending(module, trainer.optimizers[0], trainer.global_step, module.rates)
