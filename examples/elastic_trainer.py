"""One peer that trains a small GPT-2 with the Hugging Face Trainer. Start any number, at any time.

FERRULE_MASTER=localhost python examples/elastic_trainer.py
"""

import tempfile
from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from ferrule.torch import ElasticSampler, GradientAveraging
from ferrule.torch.huggingface import ElasticCallback

text = torch.tensor(list("\n".join(topics.values()).encode()))
dataset = [{"input_ids": line, "labels": line} for line in text.unfold(0, 32, 32)]
config = GPT2Config(vocab_size=256, n_positions=32, n_embd=32, n_layer=1, n_head=2)
model = GPT2LMHeadModel(config)

# The wrapper clips the mean of the peers' gradients. The trainer would clip each peer's own.
optimizer = GradientAveraging(model, torch.optim.AdamW(model.parameters(), 0.01), max_grad_norm=1)


class ElasticTrainer(Trainer):  # type: ignore[misc]
    def _get_train_sampler(self, *arguments: object) -> ElasticSampler:
        return ElasticSampler(dataset, optimizer)


with tempfile.TemporaryDirectory() as folder:
    trainer = ElasticTrainer(
        model,
        TrainingArguments(
            folder,
            max_steps=60,
            warmup_steps=10,
            gradient_accumulation_steps=2,
            max_grad_norm=0,
            ignore_data_skip=True,  # The sampler knows where the run is.
            logging_steps=10,
        ),
        train_dataset=dataset,
        optimizers=(optimizer, None),
        callbacks=[ElasticCallback(optimizer)],
    )
    trainer.train()
