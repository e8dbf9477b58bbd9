"""Research tools on top of a local store: experiments, geometry, maps and adapters."""
