"""Text in, a corpus folder out: tasks, workers, shards and the commit."""
