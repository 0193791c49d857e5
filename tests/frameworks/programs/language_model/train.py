"""Trains a tiny GPT-2 with Hugging Face's Trainer: python train.py --lr 0.01"""

import argparse
from pathlib import Path

from corpus import load_blocks
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

HERE = Path(__file__).parent


def train(lr, callbacks=(), resume=False):
    set_seed(0)
    model = GPT2LMHeadModel(GPT2Config.from_json_file(HERE / "model.json"))
    train_blocks, eval_blocks = load_blocks(model.config.n_positions)
    arguments = TrainingArguments(
        output_dir="out",
        learning_rate=lr,
        num_train_epochs=4,
        eval_strategy="epoch",
        logging_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        use_cpu=True,
    )
    trainer = Trainer(
        model, arguments, train_dataset=train_blocks, eval_dataset=eval_blocks, callbacks=list(callbacks)
    )
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, required=True)
    train(parser.parse_args().lr)
