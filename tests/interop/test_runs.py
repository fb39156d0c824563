"""Saves of the real Trainer, accelerate and Lightning: broken at random, pruned, and given another rate.

A save resumes if the trainer, started from it, ends bit for bit where the run that never stopped did.
"""

import json
import logging
import random
import shutil
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
import trainers
from support import BUILD, assert_same, exported, run, run_json
from torch.optim import lr_scheduler as schedules
from trainers import RATE, new_model, with_accelerate, with_lightning, with_trainer
from transformers import AutoModelForCausalLM

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
pytestmark = pytest.mark.filterwarnings("ignore")

# None has dropout, so that the random generators' state makes no difference.
RECIPES = {
    "llama": ({}, {}),
    "tied-cosine": ({"model_type": "qwen2"}, {"lr_scheduler_type": "cosine", "warmup_steps": 3}),
    "accumulating": ({"model_type": "qwen3"}, {"gradient_accumulation_steps": 2, "optim": "adamw_torch"}),
    "adafactor": ({"model_type": "qwen3"}, {"optim": "adafactor"}),
    "lora": ({"lora": True}, {}),
}


def verdict(save):
    done = subprocess.run([BUILD / "ckpt", "check", save, "--json"], capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stderr
    resumes = json.loads(done.stdout)["checkpoints"][0]["resumes"]
    return bool(resumes and resumes["possible"] and not resumes["condition"])


def goes_on(resume, whole):
    try:
        return resume().continues(whole)
    except Exception:
        return False


def edit_pickle(path, change):
    content = torch.load(path, weights_only=False)
    change(content)
    torch.save(content, path)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def damage(draw, file):
    """One of the things that happen to any file."""
    data = file.read_bytes()
    how = draw.choice(["removed", "cut", "emptied", "zeroed"])
    file.unlink()
    if how != "removed":
        file.write_bytes(
            {"cut": data[: draw.randrange(1, len(data) - 2)], "emptied": b"", "zeroed": bytes(len(data))}[how]
        )
    return f"{file.name} {how}"


def spoil_optimizer(draw, optimizer):
    how = draw.choice(["ahead", "behind", "blank", "nan"])
    for state in optimizer["state"].values():
        state["step"] += {"ahead": 3, "behind": -1}.get(how, 0)
    if how == "blank":
        optimizer["state"].clear()
    elif how == "nan":
        moments = [value for name, value in optimizer["state"][0].items() if name.startswith("exp_avg")]
        moments[0].fill_(torch.nan)


def spoil_weights(draw, file):
    weights = safetensors.torch.load(file.read_bytes())
    name = draw.choice(sorted(weights))
    how = draw.choice(["dropped", "grown", "nan"])
    if how == "dropped":
        del weights[name]
    else:
        weights[name] = torch.cat([weights[name]] * 5) if how == "grown" else weights[name] * torch.nan
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    return f"{name} {how}"


def break_trainer_save(draw, save, others, stranger):
    def damaged():
        return damage(draw, draw.choice(sorted(save.iterdir())))

    def mixed():
        other = draw.choice(others)
        names = draw.sample(["optimizer.pt", "scheduler.pt", "trainer_state.json", "rng_state.pth"], draw.randint(1, 2))
        for name in names:
            shutil.copy(other / name, save / name)
        return f"{names} from {other.name}"

    def foreign():
        shutil.copy(stranger / "optimizer.pt", save)
        return "another model's optimizer"

    def misnamed():
        first, second = draw.sample(["optimizer.pt", "scheduler.pt", "rng_state.pth"], 2)
        shutil.copy(save / first, save / second)
        return f"{first} as {second}"

    def optimizer():
        edit_pickle(save / "optimizer.pt", lambda state: spoil_optimizer(draw, state))
        return "optimizer spoiled"

    def state():
        key = draw.choice(["global_step", "total_flos", "log_history", "best_metric"])
        edit_json(save / "trainer_state.json", lambda state: state.pop(key))
        return f"no {key}"

    def weights():
        return spoil_weights(draw, next(save.glob("*.safetensors")))

    def harmless():
        (save / draw.choice(["notes.txt", "eval.json"])).write_text("{")
        return "a further file"

    return draw.choice(
        [damaged, damaged, damaged, damaged, mixed, mixed, foreign, misnamed, optimizer, state, weights, harmless]
    )()


def assert_agreement(trials, whole, trial):
    """`trial` makes a broken save from a seed, and gives it, what was done, and how to resume it."""
    wrong, answers = [], []
    for seed in range(trials):
        save, done, resume = trial(seed)
        answers.append(goes_on(resume, whole))
        if verdict(save) != answers[-1]:
            wrong.append(f"seed {seed}, {done}: it {'resumes' if answers[-1] else 'does not resume'}")
    print(f"{trials} broken saves, of which {sum(answers)} resume")
    assert any(answers) and not all(answers)
    assert not wrong


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_verdict_is_the_trainers(tmp_path, recipe):
    model, settings = RECIPES[recipe]
    whole = with_trainer(tmp_path / "run", model=new_model(**model), **settings)
    with_trainer(tmp_path / "wider", model=new_model(**model, hidden_size=12), **settings)
    run("check", tmp_path / "run", "--strict")
    others = [tmp_path / f"run/checkpoint-{step}" for step in (2, 4, 6, 10)]

    def trial(seed):
        save = Path(shutil.copytree(tmp_path / "run/checkpoint-8", tmp_path / f"{seed}/checkpoint-8"))
        done = break_trainer_save(random.Random(f"{recipe}{seed}"), save, others, tmp_path / "wider/checkpoint-8")
        return (
            save,
            done,
            lambda: with_trainer(tmp_path / "out", save, new_model(**model), save_strategy="no", **settings),
        )

    assert_agreement(30, whole, trial)


def test_the_verdict_is_accelerates(tmp_path):
    whole = with_accelerate(tmp_path / "run")
    with_accelerate(tmp_path / "wider", width=7)

    def trial(seed):
        draw, save = random.Random(seed), Path(shutil.copytree(tmp_path / "run/step_6", tmp_path / f"{seed}/step_6"))
        done = draw.choice(["damaged", "damaged", "mixed", "weights"])
        if done == "damaged":
            file = draw.choice(sorted(save.iterdir()))
            done = damage(draw, file)
            if done == "scheduler.bin removed":  # only the script knows that it has one
                file.touch()
        elif done == "mixed":
            files = [
                "run/step_2/optimizer.bin",
                "run/step_8/optimizer.bin",
                "run/step_8/scheduler.bin",
                "wider/step_6/optimizer.bin",
            ]
            shutil.copy(tmp_path / (done := draw.choice(files)), save)
        else:
            done = spoil_weights(draw, save / "model.safetensors")
        return save, done, lambda: with_accelerate(None, save)

    assert_agreement(40, whole, trial)


def test_the_verdict_is_lightnings(tmp_path):
    whole = with_lightning(tmp_path / "run")
    with_lightning(tmp_path / "wider", width=7)
    name = "epoch=2-step=6.ckpt"

    def trial(seed):
        draw, save = random.Random(seed), Path(shutil.copy(tmp_path / "run" / name, tmp_path / f"{seed}.ckpt"))
        done = draw.choice(["damaged", "key", "key", "optimizer", "mixed", "weight"])
        if done == "damaged":
            save.write_bytes(save.read_bytes()[: draw.randrange(9000)])
        elif done == "key":
            done = draw.choice(
                ["optimizer_states", "lr_schedulers", "loops", "state_dict", "callbacks", "hyper_parameters"]
            )
            edit_pickle(save, lambda content: content.pop(done))
        elif done == "optimizer":
            edit_pickle(save, lambda content: spoil_optimizer(draw, content["optimizer_states"][0]))
        elif done == "mixed":
            done, key = draw.choice(
                [
                    ("run/epoch=0-step=2.ckpt", "optimizer_states"),
                    ("run/epoch=0-step=2.ckpt", "lr_schedulers"),
                    (f"wider/{name}", "optimizer_states"),
                ]
            )
            edit_pickle(save, lambda content: content.update({key: torch.load(tmp_path / done)[key]}))
        else:
            edit_pickle(save, lambda content: content["state_dict"].pop(draw.choice(sorted(content["state_dict"]))))
        return save, done, lambda: with_lightning(tmp_path / f"out{seed}", save)

    assert_agreement(40, whole, trial)


@pytest.mark.parametrize("model", [*({"model_type": name} for name in trainers.OWN_SIZES), {"lora": True}], ids=str)
def test_a_trainers_optimizer_gets_the_right_names(tmp_path, model):
    whole = with_trainer(tmp_path, model=new_model(**model), max_steps=2)
    wanted = {name.replace(".default.", "."): value for name, value in whole.moments.items() if value.ndim}
    assert_same(exported(tmp_path / "checkpoint-2", "--view", "optimizer"), wanted)
    resumed = with_trainer(tmp_path / "out", tmp_path / "checkpoint-2", new_model(**model), max_steps=2)
    is_restored = all(torch.equal(resumed.weights[name], weight) for name, weight in whole.weights.items())
    assert verdict(tmp_path / "checkpoint-2") == is_restored


def test_experts_resume_on_the_condition_that_is_named(tmp_path):
    whole, save = with_trainer(tmp_path, model=new_model("mixtral")), tmp_path / "checkpoint-8"
    assert "from_pretrained" in run_json(tmp_path)["saves"][3]["condition"]
    assert not with_trainer(tmp_path / "out", save, new_model("mixtral")).continues(whole)
    assert with_trainer(tmp_path / "out", save, AutoModelForCausalLM.from_pretrained(save)).continues(whole)


def test_a_pruned_run_resumes_and_finds_its_best(tmp_path):
    evaluated = dict(eval_strategy="steps", eval_steps=2, metric_for_best_model="loss", load_best_model_at_end=True)
    evaluated["greater_is_better"] = True  # so that an early save is the best
    whole = with_trainer(tmp_path, **evaluated)
    state = json.loads((tmp_path / "checkpoint-10/trainer_state.json").read_text())
    shutil.rmtree(tmp_path / "checkpoint-10")
    best = Path(state["best_model_checkpoint"])
    assert run_json(tmp_path)["best"] == str(best)
    run("prune", tmp_path, "--keep", "best,last", "--yes")
    run("prune", tmp_path, "--strip-optimizer", "--yes")
    assert sorted(tmp_path.iterdir()) == [best, tmp_path / "checkpoint-8"]
    assert not (best / "optimizer.pt").exists()
    assert with_trainer(tmp_path, True, **evaluated).continues(whole)


def test_a_pruned_lightning_run_resumes_and_its_stripped_saves_load(tmp_path):
    whole = with_lightning(tmp_path)
    (tmp_path / "epoch=4-step=10.ckpt").unlink()
    run("prune", tmp_path, "--strip-optimizer", "--yes")
    assert trainers.Module.load_from_checkpoint(tmp_path / "epoch=1-step=4.ckpt").hparams.width == 6
    assert with_lightning(tmp_path / "out", run_json(tmp_path)["resume_from"]).continues(whole)


def assert_scaled(resumed, whole, factor):
    assert resumed.first_step > 1
    assert resumed.rates == pytest.approx([rate * factor for rate in whole.rates[resumed.first_step - 1 :]], rel=1e-9)


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant", "polynomial", "reduce_lr_on_plateau"])
def test_a_new_rate_is_the_one_that_trainer_goes_on_with(tmp_path, schedule):
    settings = dict(lr_scheduler_type=schedule, warmup_steps=5)
    if "plateau" in schedule:
        settings |= dict(eval_strategy="steps", eval_steps=2, lr_scheduler_kwargs={"patience": 100})
    whole = with_trainer(tmp_path, **settings)
    run("check", tmp_path, "--strict")
    run("set", tmp_path / "checkpoint-4", "--lr", "3e-4", "--in-place")
    assert_scaled(with_trainer(tmp_path / "out", tmp_path / "checkpoint-4", **settings), whole, 3e-4 / RATE)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: schedules.CosineAnnealingLR(optimizer, 10, eta_min=RATE / 10),
        lambda optimizer: schedules.StepLR(optimizer, 3),
        lambda optimizer: schedules.OneCycleLR(optimizer, RATE, total_steps=11),
        lambda optimizer: schedules.CyclicLR(optimizer, RATE / 10, RATE, step_size_up=3),
        lambda optimizer: schedules.SequentialLR(
            optimizer, [schedules.LinearLR(optimizer, total_iters=6), schedules.ExponentialLR(optimizer, 0.5)], [6]
        ),
    ],
    ids=["cosine", "step", "one-cycle", "cyclic", "sequential"],
)
def test_a_new_rate_scales_each_of_torchs_schedules_under_accelerate(tmp_path, schedule):
    whole = with_accelerate(tmp_path, schedule=schedule)
    run("check", tmp_path, "--strict")
    run("set", tmp_path / "step_4", "--lr", "3e-4", "--in-place")
    assert_scaled(with_accelerate(None, tmp_path / "step_4", schedule), whole, 3e-4 / RATE)


def test_a_new_rate_is_the_one_that_lightning_goes_on_with(tmp_path):
    whole = with_lightning(tmp_path)
    run("set", tmp_path / "epoch=1-step=4.ckpt", "--lr", "3e-4", "-o", tmp_path / "slower.ckpt")
    assert_scaled(with_lightning(tmp_path / "out", tmp_path / "slower.ckpt"), whole, 3e-4 / RATE)


def test_an_optimizer_further_down_is_stripped(tmp_path):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in (1, 2):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        state = {"model": model.state_dict(), "optimizers": {"AdamW": optimizer.state_dict()}, "step": step}
        torch.save({"state": state}, tmp_path / f"step_{step}.pt")
    run("prune", tmp_path, "--strip-optimizer", "--yes")
    assert list(torch.load(tmp_path / "step_1.pt")["state"]) == ["model", "step"]
    assert "optimizers" in torch.load(tmp_path / "step_2.pt")["state"]
