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
    rank, world_size = os.environ.get("RANK") or None, os.environ.get("WORLD_SIZE") or None
    if rank is None and world_size in (None, "1"):
        return 0, 1
    if not (rank and world_size and rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size)):
        raise OptionError(
            f"the environment has RANK={rank} and WORLD_SIZE={world_size}, which don't name a rank. "
            "Set both, or give the Loader rank= and world_size=."
        )
    return int(rank), int(world_size)
