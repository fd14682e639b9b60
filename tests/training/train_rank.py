"""One of two ranks of `ml.train`: `FOLDER RANK BACKEND`, where the last is torch.compile's."""

import gc
import json
import os
import sys
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path

import torch.distributed as dist

import maskloom as ml
from tests.training import small_run
from tests.training.processes import listening_addresses
from tests.training.test_fast_step import counts_of_a_step, new_model, train, with_room_for

CUT = {"batch_size": None, "step_tokens": 2048, "optimizer": "adamw"}


def with_unused_weights():
    return new_model("esm", position_embedding_type="absolute", mask_token_id=4, token_dropout=False)


def train_compiled_and_not(folder, backend):
    options = {"steps": 4, "gradient_checkpointing": True, "dropout": 0.0, "optimizer": "adamw", "batch_size": 2}
    wide = {"hidden_size": 256, "num_attention_heads": 4, "initializer_range": 0.02}
    train(folder / "eager", new_model(**wide), **options)
    os.environ["ACCELERATE_DYNAMO_BACKEND"] = backend
    train(folder / "compiled", new_model(**wide), compile=True, **options)


def main(folder, rank, backend):
    gc.freeze()
    # A file, because torch's TCP store listens on every interface. Nothing is opened at MASTER_PORT.
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    results = {}

    small_run.train(folder / "whole", small_run.config(0), batch_size=2)
    for name in ("stopped", "resumed"):
        with small_run.Interrupting(5) if rank else nullcontext(), suppress(SystemExit):  # one rank's signal stops both
            small_run.train(folder / name, small_run.config(0), batch_size=2)
    small_run.train(folder / "resumed", small_run.config(0), batch_size=2)

    results["unused"] = train(folder / "unused", with_unused_weights(), batch_size=2, optimizer="adamw").loss_after
    model, sizes = new_model(), Counter()
    model.bert.embeddings.register_forward_hook(lambda part, _, out: sizes.update([out.numel() // 16] * part.training))
    results["cut"] = train(folder / "cut", with_room_for(300, model) if rank else model, **CUT).loss_after
    results["pass tokens"] = sizes.most_common(1)[0][0]
    results["step"] = counts_of_a_step(folder / "counted", new_model(), grad_accum_steps=2)
    try:
        train(folder / f"disk{rank}")
    except ml.OptionError as error:
        results["apart"] = str(error)
    train_compiled_and_not(folder, backend)
    results["listening"] = listening_addresses()
    dist.barrier()
    dist.destroy_process_group()
    (folder / f"results{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
