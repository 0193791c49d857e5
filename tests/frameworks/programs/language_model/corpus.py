"""The text beside this file, as blocks of character codes."""

from pathlib import Path


def load_blocks(length):
    """Returns those to train on, and those to evaluate on."""
    codes = list(Path(__file__).with_name("corpus.txt").read_bytes())
    blocks = [codes[start : start + length] for start in range(0, len(codes) - length, length)]
    examples = [{"input_ids": block, "labels": block} for block in blocks]
    return examples[8:], examples[:8]
