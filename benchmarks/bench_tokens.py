"""Text to packed rows with GPT-2's tokenizer, packing without cuts, and files of tokens."""

import json
import statistics
import sysconfig
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow
from bench_operators import grain_source
from harness import Beside, Bound, Ratio, rate

import feedline as fl

ROW, BATCH, CHATS, WINDOW, TEXT_CHARACTERS, TURNS = 2048, 256, 20_000, 1000, 1_000_000, 9


def chats():
    """Log-normal lengths, with a median of 400 tokens and a long tail that is cut at the row."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(400), 0.9, CHATS).astype(int).clip(8, ROW)
    return [{"tokens": rng.integers(1, 50_000, length, np.int32)} for length in lengths]


def packed_whole(library, sequences):
    if library == "feedline":
        return fl.Dataset.from_sequence(sequences).pack(ROW, split=False, window=WINDOW).batch(32)
    import grain

    # As many open rows as one of our windows makes.
    options = {"length_struct": {"tokens": ROW}, "num_packing_bins": WINDOW * 570 // ROW}
    return grain.experimental.BestFitPackIterDataset(grain_source(sequences), **options).batch(32)


def tokens_in(batch):
    return np.count_nonzero(batch["tokens"])


def fill(library):
    batches = list(packed_whole(library, chats()))
    return sum(map(tokens_in, batches)) / sum(batch["tokens"].size for batch in batches)


def packing_rate(library):
    sequences = chats()
    return rate(packed_whole(library, sequences).__iter__, sum(len(chat["tokens"]) for chat in sequences), tokens_in)


def documents(characters):
    """Real prose and code that every machine has: Python's own manual pages and library, in pieces of varied size."""
    library = Path(sysconfig.get_path("stdlib"))
    text = "".join(path.read_text() for path in [library / "pydoc_data/topics.py", *sorted(library.glob("[a-p]*.py"))])
    sizes = np.random.default_rng(0).lognormal(np.log(characters) - 0.5, 1, 2 * TEXT_CHARACTERS // characters)
    ends = np.cumsum(sizes.astype(int) + 1)
    ends = ends[ends <= TEXT_CHARACTERS].tolist()
    return [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def share_of_the_bare_tokenizer(characters):
    """CPU seconds of `encode_batch` alone on texts in memory, over those of the whole pipeline, in turns."""
    from tokenizers import Tokenizer

    tokenizer, texts = Tokenizer.from_pretrained("openai-community/gpt2"), documents(characters)
    expected = sum(map(len, tokenizer.encode_batch(texts)))

    def tokenize(rows):
        return [encoding.ids for encoding in tokenizer.encode_batch(rows["text"].tolist())]

    def bare():
        for start in range(0, len(texts), BATCH):
            tokenizer.encode_batch(texts[start : start + BATCH])

    def pipeline():
        rows = fl.JsonLinesDataset(path).map(tokenize, vectorized=True, batch_size=BATCH).pack(ROW)
        if (found := sum(np.count_nonzero(batch["segment_ids"]) for batch in rows.batch(8))) != expected:
            raise SystemExit(f"An epoch gave {found} tokens, not {expected}")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "text.jsonl.zst")
        rows = [{"id": n, "text": text, "meta": {"url": f"doc/{n}", "score": n / 7}} for n, text in enumerate(texts)]
        path.write_bytes(pyarrow.compress("".join(f"{json.dumps(row)}\n" for row in rows).encode(), "zstd", True))
        pipeline()
        return statistics.median(cpu_seconds(bare) / cpu_seconds(pipeline) for _ in range(TURNS))


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def shuffled_windows(reader):
    """Against the usual loop over a memory map."""
    count = 20_000
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokens.bin")
        np.random.default_rng(0).integers(1, 50_000, count * ROW + 1, np.uint16).tofile(path)

        def mapped():
            tokens, starts = np.memmap(path, np.uint16, "r"), np.random.default_rng(0).permutation(count) * ROW
            for batch in starts.reshape(-1, 32).tolist():
                yield np.stack([tokens[start : start + ROW + 1] for start in batch])

        ours = fl.TokenDataset(path, ROW + 1, dtype=np.uint16, stride=ROW).shuffle(seed=0).batch(32)
        return rate(ours.__iter__ if reader == "feedline" else mapped, count)


BENCHMARKS = [
    Bound("pack_whole_fill", partial(fill, "feedline"), at_least=0.99, unit=" full"),
    Bound("pack_whole_fill_of_grain", partial(fill, "grain"), unit=" full"),
    Ratio("pack_whole", partial(packing_rate, "feedline"), {"grain": partial(packing_rate, "grain")}, 1.0, " tokens/s"),
    Bound("tokenize_pages", partial(share_of_the_bare_tokenizer, 4000), at_least=0.85, unit=" of bare"),
    Bound("tokenize_paragraphs", partial(share_of_the_bare_tokenizer, 400), at_least=0.85, unit=" of bare"),
    Beside("token_windows", {reader: partial(shuffled_windows, reader) for reader in ("feedline", "memmap")}, "/s"),
]
