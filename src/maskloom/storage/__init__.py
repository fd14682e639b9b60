"""Files: maps, atomic writes, the lock, the cache, finding files and reading them. `remote` has those at URLs."""
