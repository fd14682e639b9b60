"""Finding this process's data-parallel rank, without importing or starting any framework."""

import os
import sys

from maskloom.errors import OptionError

_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
_TASK_NUMBERS = ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID")
_OF_A_LONE_TASK = dict.fromkeys(_TASK_COUNTS, 1) | dict.fromkeys(_TASK_NUMBERS, 0)
"""Set by srun and mpirun. SLURM_NTASKS is not among them: a batch script has it, though it runs only once."""


def find_ranks(inherited: tuple[int, int] | None) -> tuple[int, int] | None:
    """The rank and the world size, if anything names them. `inherited` are those of a parent's process group."""
    return framework_ranks() or inherited or _launchers_ranks()


def refuse_missed_ranks() -> None:
    """Refuse one of several tasks of Slurm or MPI that has no rank. Tasks need not be ranks, so we don't guess."""
    for name, alone in _OF_A_LONE_TASK.items():
        value = os.environ.get(name, "")
        if value.isdecimal() and int(value) > alone:
            raise OptionError(
                f"{name}={value}, but no process group or RANK was found, so every task would get the same rows. Start "
                "the process group before taking a batch, give the Loader rank= and world_size=, or set RANK and "
                "WORLD_SIZE in each task. If the tasks are separate runs, give world_size=1, or RANK=0 WORLD_SIZE=1."
            )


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
