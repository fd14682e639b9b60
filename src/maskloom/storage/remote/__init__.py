"""URLs, downloads, and the cache of ranges through which a remote corpus is read."""
