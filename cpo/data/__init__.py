"""Reading data: `source` is the interface, `files`, `arrow` and `shards` implement it, `examples` uses it."""
