"""Finding this process's data-parallel rank, without importing or starting any framework."""

import os
import sys
import warnings

from maskloom.errors import DataWarning, OptionError

_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
"""Set by srun and mpirun. SLURM_NTASKS is not among them: a batch script has it, though it runs only once."""


def find_ranks(inherited: tuple[int, int] | None) -> tuple[int, int]:
    """The rank and the world size. `inherited` are those of a parent's process group."""
    return framework_ranks() or inherited or _launchers_ranks() or (0, 1)


def warn_if_ranks_were_missed() -> None:
    """Warn if Slurm or MPI started several tasks but no rank was found. Tasks need not be ranks, so we don't guess."""
    for name in _TASK_COUNTS:
        tasks = os.environ.get(name, "")
        if tasks.isdecimal() and int(tasks) > 1 and not (framework_ranks() or _launchers_ranks()):
            warnings.warn(
                f"{name}={tasks}, but no process group or RANK was found, so every task gets the same rows. Start the "
                "process group first, or give the Loader rank= and world_size=. If the tasks are separate runs, give "
                "it world_size=1.",
                DataWarning,
                stacklevel=2,
            )
            return


def framework_ranks() -> tuple[int, int] | None:
    """The rank and world size of an initialised torch, JAX or Paddle process group."""
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    jax = sys.modules.get("jax")
    if jax is not None and getattr(jax.distributed, "is_initialized", lambda: True)() and jax.process_count() > 1:
        return jax.process_index(), jax.process_count()
    paddle = sys.modules.get("paddle.distributed")
    if paddle is not None and paddle.is_initialized():
        return paddle.get_rank(), paddle.get_world_size()
    return None


def _launchers_ranks() -> tuple[int, int] | None:
    """What a launcher has set: torchrun's variables, or else those of `paddle.distributed.launch`."""
    names = ("RANK", "WORLD_SIZE")
    if not any(map(os.environ.get, names)):
        names = ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM")
    rank, world_size = (os.environ.get(name) or None for name in names)
    if rank is None and world_size in (None, "1"):
        return None
    if not (rank and world_size and rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise OptionError(
            f"the environment has {names[0]}={rank} and {names[1]}={world_size}, which don't name a rank. "
            "Start the process group first, set both, or give the Loader rank= and world_size=."
        )
    return int(rank), int(world_size)
