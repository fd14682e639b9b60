"""One of two ranks. It does every scenario, because importing the frameworks costs more than they all do."""

import gc
import json
import os
import runpy
import sys
from pathlib import Path

import accelerate
import torch
import torch.distributed as dist

import maskloom as ml
from tests.support import ROOT
from tests.training import runs
from tests.training.processes import listening_addresses


def refusal(function):
    try:
        function()
    except ml.Error as error:
        return str(error)


def run_example(folder, store, *arguments):
    sys.argv = ["", str(folder / "example"), "--rendezvous", (folder / store).as_uri(), *arguments]
    return runs.weights(runpy.run_path(str(ROOT / "examples" / "with_torchrun.py"))["model"])


def main(folder, rank):
    gc.freeze()
    results, phases = {}, {"whole": {}, "stopped": {"stop": runs.STOP}, "resumed": {"resume": True}}
    # Made before anything tells the rank, as under Lightning.
    kinds = [(name, last) for name in runs.RUNS for last in ("drop", "wrap")]
    loaders = {(*kind, phase): runs.make_loader(2, last=kind[1]) for kind in kinds for phase in phases}
    loaders |= {
        (name, "staged", phase): runs.staged_loader(2) for name in runs.RUNS for phase in ("stopped", "resumed")
    }
    # A file, because torch's TCP store listens on every interface. Nothing is opened at MASTER_PORT.
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    for (name, last, phase), loader in loaders.items():
        # Each time, because Lightning removes WORLD_SIZE when it ends.
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        model = runs.RUNS[name](folder / f"{name}-{last}", loader, **phases[phase])
        results[f"{name} {last} {phase}"] = {"seen": model.seen, "weights": runs.weights(model)}
        dist.barrier()

    gloo = {"ddp_backend": "gloo"}
    with_filler = runs.make_loader(2, runs.corpus(5), last="pad")  # rank 1's second batch is all filler
    results["sgd"] = runs.one_sgd_step(folder / "sgd", with_filler, runs.make_model(), **gloo)
    results["validation"] = runs.validate(folder / "validation", 2, **gloo)
    unsharded = runs.make_loader(2, rank=0, world_size=1)
    results["unsharded"] = refusal(runs.make_trainer(folder / "no", runs.make_model(), unsharded, **gloo).train)
    dataloader = torch.utils.data.DataLoader(runs.make_loader(2), batch_size=None)
    results["prepared"] = refusal(lambda: accelerate.Accelerator(cpu=True).prepare(dataloader))
    results["listening"] = listening_addresses()
    dist.barrier()
    dist.destroy_process_group()

    results["example"] = [run_example(folder, f"store{steps}", "--steps", str(steps)) for steps in (2, 4)]
    (folder / "unbroken").mkdir(exist_ok=True)
    results["example"].append(run_example(folder / "unbroken", "store", "--steps", "4"))
    (folder / f"results{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
