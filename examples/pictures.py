"""Teach SmolVLM a code that only the picture can answer: each colour of disc stands for a word.

Run it with: python examples/pictures.py
"""

import random

from PIL import Image, ImageDraw

import snugtune

WORDS = {"red": "Stop.", "green": "Go.", "blue": "Wait."}


def row(colour: str, rng: random.Random) -> dict:
    picture, x, y = Image.new("RGB", (128, 128), "white"), rng.randint(0, 64), rng.randint(0, 64)
    ImageDraw.Draw(picture).ellipse((x, y, x + 60, y + 60), colour)
    return {"image": picture, "question": "What does the signal say?", "answer": WORDS[colour]}


if __name__ == "__main__":
    rng = random.Random(0)
    snugtune.train(
        model="HuggingFaceTB/SmolVLM-256M-Instruct",
        data=[row(colour, rng) for colour in [*WORDS] * 4],
        eval_data=[row(colour, rng) for colour in [*WORDS] * 2],
        max_image_size=512,  # Otherwise the processor enlarges each picture to 17 tiles.
        batch_size=3,
        epochs=5,
        learning_rate=1e-3,
        metric="exact",
        max_new_tokens=4,
        eval_every=0,
        out="runs/pictures",
    )
