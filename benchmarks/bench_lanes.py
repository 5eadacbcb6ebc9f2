"""Lanes: what many of them cost on one rank, and what one rank of many does."""

import json
import os
import statistics
import time
from functools import cache, partial
from itertools import islice

from bench_shares import corpus
from harness import Bound

import feedline as fl

ROW = 2048


@cache
def gpt2():
    # Its own threads would hide how ours are shared.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained("openai-community/gpt2")


def tokenize(document):
    return gpt2().encode_batch([document["text"]])[0].ids


def as_bytes(document):
    return list(document["text"].encode())


def rows(lanes, encode=tokenize, files=3, buffer_size=100):
    """Two corpora, mixed and packed in each lane."""
    sources = [fl.JsonLinesDataset(corpus("jsonl", files)), fl.ParquetDataset(corpus("parquet", 3))]

    def make_lane(lane):
        shares = [lane.share(source.shuffle_files(seed=0)).repeat() for source in sources]
        documents = [share.shuffle(buffer_size, seed=0).map(encode, fl.AUTOTUNE) for share in shares]
        return fl.Dataset.mix(dict(zip("ab", documents, strict=True)), {"a": 0.8, "b": 0.2}, size=len).pack(ROW)

    return fl.Dataset.from_lanes(make_lane, lanes)


def cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def many_lanes_over_one(encoder, batches):
    """Rows for each CPU second after a warm-up, in alternating turns. Both have the same budget for read-ahead."""
    one, many = (iter(rows(lanes, globals()[encoder]).batch(64)) for lanes in (1, 64))

    def turn(it):
        sum(1 for _ in islice(it, batches))
        # What its workers go on to make belongs to this turn, and not to the other's.
        while cpu_seconds(partial(time.sleep, 0.05)) > 0.005:
            pass

    costs = [[cpu_seconds(partial(turn, it)) for it in (one, many)] for _ in range(6)][2:]
    return sum(first for first, _ in costs) / sum(second for _, second in costs)


def most_tokenized_of_eight_ranks():
    """The tokens that a rank makes in 40 steps of 512 rows, over those that it delivers. A byte stands for a token."""
    shares = []
    for rank in range(8):
        made = []

        def counted(document, made=made):
            made.append(len(tokens := as_bytes(document)))
            return tokens

        with iter(rows(64, counted).take(40 * 512).shard(8, rank).batch(64).prefetch()) as it:
            delivered = sum(batch["tokens"].size for batch in it)
        shares.append(sum(made) / delivered)
    return max(shares)


def merged_after(ds, ranks, steps):
    states = []
    for rank in range(ranks):
        with iter(ds.shard(ranks, rank).batch(8)) as it:
            for _ in range(steps):
                next(it)
            states.append(it.state_dict())
    return fl.merge_states(states)


def state_bytes_for_each_lane(merged):
    ds = rows(64, as_bytes)
    if merged:
        return len(json.dumps(merged_after(ds, 8, 400))) / 64
    it = iter(ds.shard(8, 3).batch(8))
    return len(json.dumps([it.state_dict() for _ in islice(it, 400)][-1])) / 8


def many_ranks_over_few(what):
    """One rank's CPU time over 10,000 files, with a lane for each of 1,024 ranks over a lane for each of 8."""

    def cost(ranks):
        # One rank that runs all the lanes gives the state that merging them all would.
        state = merged_after(rows(ranks, as_bytes, 10_000, 4), 1, ranks // 8) if what == "restore" else None

        def first_batch(ds):
            with iter(ds) as it:
                if state is not None:
                    it.load_state_dict(state)
                next(it)

        listed = [rows(ranks, as_bytes, 10_000, 4).shard(ranks, 3).batch(8) for _ in range(7)]
        return statistics.median(cpu_seconds(partial(first_batch, ds)) for ds in listed)

    return cost(1024) / cost(8)


BENCHMARKS = [
    Bound("64_lanes_over_one", partial(many_lanes_over_one, "tokenize", 40), at_least=0.75, unit="x"),
    Bound("64_lanes_over_one_on_bytes", partial(many_lanes_over_one, "as_bytes", 150), at_least=0.75, unit="x"),
    Bound("tokenized_by_one_of_8", most_tokenized_of_eight_ranks, at_most=1.1, unit="x"),
    Bound("first_batch_1024_over_8", partial(many_ranks_over_few, "start"), at_most=1.5, unit="x"),
    Bound("restore_1024_over_8", partial(many_ranks_over_few, "restore"), at_most=1.5, unit="x"),
    Bound("merged_state_for_each_lane", partial(state_bytes_for_each_lane, True), at_most=1000, unit=" bytes"),
    Bound("own_state_for_each_lane", partial(state_bytes_for_each_lane, False), at_most=1000, unit=" bytes"),
]
