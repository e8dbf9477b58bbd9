"""From a question to its sentence, turn, State and mount plan, or to a precise refusal."""
