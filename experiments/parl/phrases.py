"""Train a tokenizer in which letters and numbers stand alone, and the text between two is a token.

    python experiments/parl/phrases.py OUT FILE...

It makes the teacher's conversations half as long as an ordinary BPE would.
"""

import itertools
import json
import re
import sys
from pathlib import Path

from tokenizers import models, trainers

from kimijax.data import load_tokenizer
from kimijax.data.chat import Chat
from kimijax.data.tokenizer.base import BYTE_ALPHABET, Tokenizer, byte_level

out, *files = map(Path, sys.argv[1:])
chat, texts = Chat(load_tokenizer("bytes+chat")), []
for file in files:
    with file.open() as lines:
        for record in map(json.loads, itertools.islice(lines, 64)):
            texts += re.split(r"<\|\w+\|>|</?think>", chat.text(record["messages"]))
pipeline = byte_level(models.BPE(), r"\b[A-Za-z]\b|\d+")
trainer = trainers.BpeTrainer(initial_alphabet=list(BYTE_ALPHABET), show_progress=False)
pipeline.train_from_iterator(texts, trainer)
out.mkdir()
Tokenizer(pipeline).save(out)
