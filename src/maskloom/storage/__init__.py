"""Files: maps, atomic writes, the lock, the cache, finding files, and reading them from anywhere."""
