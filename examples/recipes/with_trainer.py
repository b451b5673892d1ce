"""Trains with Hugging Face's Trainer, and prints the loss of each step."""

import tempfile

import transformers
from language import BATCH, ON_GPU, make_model, make_samples

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        torch_compile=True,
        bf16=ON_GPU,
        per_device_train_batch_size=BATCH,
        learning_rate=5e-5,
        num_train_epochs=1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(make_model(), arguments, train_dataset=make_samples())
    trainer.train()
print("losses", [each["loss"] for each in trainer.state.log_history if "loss" in each])
