"""Trains a tiny GPT-2 on lanes of packed text, and resumes from a checkpoint to the weights of the unbroken run."""

import tempfile

import torch
import transformers

import feedline as fl
from feedline.integrations.transformers import Trainer

sums = fl.Dataset.range(1000).map(lambda n: list(f"{n} + {n} = {2 * n}\n".encode()))


def make_lane(lane):
    packed = lane.share(sums).repeat().shuffle(50, seed=0).pack(32)
    return packed.map(lambda row: {"input_ids": row["tokens"], "labels": row["tokens"]})


def train(folder, checkpoint=None):
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=10, eos_token_id=10))
    args = transformers.TrainingArguments(folder, max_steps=20, save_steps=10, report_to="none", disable_tqdm=True)
    Trainer(model, args, train_dataset=fl.Dataset.from_lanes(make_lane, 4)).train(checkpoint)
    return model.lm_head.weight


with tempfile.TemporaryDirectory() as folder:
    unbroken = train(folder)
    assert torch.equal(train(folder, f"{folder}/checkpoint-10"), unbroken)
    print("The resumed run has the unbroken run's weights.")
