"""Research tools on top of a store: experiments, geometry, maps and adapters."""
