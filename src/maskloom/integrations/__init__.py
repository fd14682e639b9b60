"""Support for torch's DataLoader and distributed checkpoints, torchdata, Lightning and Accelerate.

These libraries, the hosts, iterate over a loader, copy it or save it. We use their public hooks where they exist:
`state_dict`, `load_state_dict`, `sampler.set_epoch` and `get_worker_info`. None has a hook that tells an iterable who
is iterating over it, so we find the host's objects on the call stack. Where that fails, the result is an error and
never a wrong position. Importing this package imports no host.
"""
