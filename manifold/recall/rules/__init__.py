"""Rules about English that decide whether a sentence answers a question. They read no store.

`questions` reads a message into `needs`. `judging` decides whether a sentence answers one, by what
`answers`, `clauses`, `moods` and `values` find in it. `supersession` compares two answers, and
`replies` tells a model's contributions from its guesses. `framing` finds what a speaker only pasted
or imagined, and `rewording` puts a sentence in a known form. `substitution` words the claims that
the entailment model judges. The word lists are in `vocabulary`.

The patterns are written in the notation of `propositions.patterns`.
"""
