"""Accuracy of MiniLM fine-tuned from a CSV of fortunes by category, beside transformers' Trainer.

python -m benchmarks.fortunes /usr/share/games/fortunes      # Debian's package `fortunes`

The float32 file learns all its weights, and the int8 file learns adapters. The peer does the same
on float32 weights. Both start from the same head and adapters and see the same batches, with no
dropout, which the exports lack; chance would otherwise move either result by about a point.
Only their warm-ups differ, since transformers takes its first step at a rate of 0.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

from anydnn.runtime import select_device
from anydnn.train.tasks.job import Job
from anydnn.train.tasks.kinds import task_for
from anydnn.train.tasks.task import Request
from benchmarks.report import Report

Rows = list[tuple[str, str]]

EXPORT, WEIGHTS = "hf://Xenova/all-MiniLM-L6-v2/onnx", "sentence-transformers/all-MiniLM-L6-v2"
CATEGORIES = (
    *("art", "computers", "definitions", "knghtbrd", "men-women", "people", "platitudes"),
    *("politics", "science", "startrek", "work", "zippy"),
)
LONGEST = 140
RECIPES = {
    "float32": ("model.onnx", {"epochs": 2, "batch_size": 32, "lr": 1e-4}),
    "int8": ("model_quantized.onnx", {"epochs": 2, "batch_size": 32, "lr": 1e-3, "lora": 8}),
}


def fortunes(folder: Path) -> Rows:
    categories = {
        text.strip(): name
        for name in CATEGORIES
        for text in (folder / name).read_text().split("\n%\n")
        if 0 < len(text.strip()) <= LONGEST
    }
    rows = list(categories.items())
    random.Random(0).shuffle(rows)
    return rows


def write_table(path: Path, rows: Rows) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "category"), *rows])
    return path


def command(*words: object) -> dict:
    line = [sys.executable, "-m", "anydnn", *map(str, words), "--json"]
    return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)


class Classifier(torch.nn.Module):
    """It starts as the job's model does."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(
            WEIGHTS, hidden_dropout_prob=0, attention_probs_dropout_prob=0, add_pooling_layer=False
        )
        start = job.task.model.weights
        self.weight, self.bias = (
            torch.nn.Parameter(torch.tensor(start[f"head.{name}"])) for name in ("weight", "bias")
        )
        if rank := job.recipe.lora:
            config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
            peft.inject_adapter_in_model(config, self.encoder)
            for step in job.task.model.body.steps:
                if step.inputs and step.inputs[0].endswith(".lora_base"):
                    layer = step.outputs[0].partition("/MatMul")[0].strip("/").replace("/", ".")
                    down = start[step.inputs[0].replace(".lora_base", ".lora_A")]
                    adapter = self.encoder.get_submodule(layer).lora_A["default"]
                    adapter.weight.data = torch.tensor(down.T.copy())

    def forward(self, input_ids, attention_mask, labels):
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        mask = attention_mask[..., None]
        logits = (states * mask).sum(1) / mask.sum(1) @ self.weight + self.bias
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def in_transformers(job: Job, training: Rows, test: Rows, folder: Path) -> tuple[float, float]:
    """The accuracy, and the last epoch's loss."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(WEIGHTS)
    recipe, model = job.recipe, Classifier(job)
    epochs = iter([job.batches(epoch) for epoch in range(recipe.epochs)])

    def collate(rows: Rows) -> dict:
        labels = torch.tensor([CATEGORIES.index(name) for _, name in rows])
        texts = [text for text, _ in rows]
        tokens = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
        return {**tokens, "labels": labels}

    class Epoch:
        def __len__(self) -> int:
            return len(job.batches(0))

        def __iter__(self):
            return (batch.tolist() for batch in next(epochs))

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader(training, batch_sampler=Epoch(), collate_fn=collate)

        def get_decay_parameter_names(self, model):
            return [name for name, _ in model.named_parameters()]

    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=recipe.epochs,
        learning_rate=recipe.lr,
        weight_decay=0.01,
        lr_scheduler_type="cosine",
        warmup_steps=recipe.epochs * len(Epoch()) // 20,
        max_grad_norm=0,
        per_device_eval_batch_size=32,
        logging_strategy="epoch",
        save_strategy="no",
        report_to="none",
        remove_unused_columns=False,
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = Trainer(model, arguments, collate)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    found = trainer.predict(sorted(test, key=lambda row: len(tokenizer.tokenize(row[0]))))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return float(np.mean(found.predictions.argmax(1) == found.label_ids)), losses[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=RECIPES)
    parser.add_argument("--training", type=int, default=1600, help="rows to train on")
    parser.add_argument("--test", type=int, default=3000, help="rows to test on")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows, report = fortunes(options.folder), Report(select_device().name, None)
    training, test = rows[: options.training], rows[options.training :][: options.test]
    report.begin("fortunes", f"{len(training):,} texts to learn from, {len(test):,} to test on")
    for name in [options.only] if options.only else RECIPES:
        file, recipe = RECIPES[name]
        with tempfile.TemporaryDirectory() as temporary:
            source, tuned = f"{EXPORT}/{file}", Path(temporary, "tuned.onnx")
            table = write_table(Path(temporary, "training.csv"), training)
            job = Job(task_for(Request(source, table, 0.0)), recipe, tuned)
            theirs, their_loss = in_transformers(job, training, test, Path(temporary))
            flags = [f"--{key.replace('_', '-')}={value}" for key, value in recipe.items()]
            run = command("train", source, table, "-o", tuned, "--validation=0", *flags)
            ours = command("evaluate", tuned, write_table(table, test))["accuracy"]
        loss = run["history"][-1]["loss"]
        print(f"  {name}: the last epoch's loss is {loss:.4f}, and transformers' {their_loss:.4f}")
        text = f"{ours:.2%} / transformers {theirs:.2%}"
        report.check(f"{name}: accuracy within a point", text, passed=abs(ours - theirs) <= 0.01)
    sys.exit(report.failed)


if __name__ == "__main__":
    main()
