"""Finding this process's data-parallel rank, without importing or starting any framework."""

import os
import sys

from maskloom.errors import OptionError


def framework_rank() -> tuple[int, int] | None:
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


def environment_rank() -> tuple[int, int]:
    """What a launcher has set: torchrun's variables, or else those of `paddle.distributed.launch`."""
    names = ("RANK", "WORLD_SIZE")
    if not any(map(os.environ.get, names)):
        names = ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM")
    rank, world_size = (os.environ.get(name) or None for name in names)
    if rank is None and world_size in (None, "1"):
        return 0, 1
    if not (rank and world_size and rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise OptionError(
            f"the environment has {names[0]}={rank} and {names[1]}={world_size}, which don't name a rank. "
            "Start the process group first, set both, or give the Loader rank= and world_size=."
        )
    return int(rank), int(world_size)
