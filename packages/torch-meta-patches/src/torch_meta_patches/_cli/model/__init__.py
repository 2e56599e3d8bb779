"""From a config to a model on meta, with its adapters and shards."""
