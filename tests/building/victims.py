"""Run as a program: forks builds and kills them, leaving a folder from each. Forks, because they start at once."""

import itertools
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

from maskloom.building import input_plan
from maskloom.storage import cache
from tests.building import support as building

CHANGES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir")


def fork(work):
    if child := os.fork():
        return child
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def finished(child):
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status == 0


def at_random_moments(build, root):
    start = time.monotonic()
    finished(fork(lambda: build(root / "timed")))
    duration, moments, kills = time.monotonic() - start, random.Random(0), 0
    while kills < 20:
        shutil.rmtree(output := root / f"killed-{kills}", ignore_errors=True)
        child = fork(lambda output=output: build(output))
        time.sleep(moments.uniform(0, duration))
        os.kill(child, signal.SIGKILL)
        kills += not finished(child)


def at_every_step(build, root):
    """Before the first change to the file system, before the second, and so on."""

    def doomed(output, step):
        steps = itertools.count()

        def watch(event, _):
            if event in CHANGES and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        build(output)

    for step in itertools.count():
        output = root / f"killed-{step}"
        if (root / "before").exists():
            shutil.copytree(root / "before", output)
        if finished(fork(lambda output=output, step=step: doomed(output, step))):
            break


if __name__ == "__main__":
    how, root, *flags = sys.argv[1:]
    root, input_plan.BATCH_BYTES, cache.cache_folder = Path(root), building.SMALL_BATCH, lambda name: None
    os.fsync = lambda descriptor: None
    building.build(["Loads all that a build needs."], root / "warm")
    options = dict.fromkeys(flags, True)
    globals()[how](lambda output: building.build(root / "in", output, **options), root)
